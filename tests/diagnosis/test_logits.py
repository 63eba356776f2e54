"""Logits and log-probabilities as distributions."""

import numpy as np
import pytest

from tests.dumps import BF16, normal, write_npy

LOGITS = 3 * normal(4, 64, 50)
NOISY = LOGITS + 0.04 * normal(4, 64, 50, seed=1)
RANDOM = np.random.default_rng(0)
CHOSEN = (NOISY + RANDOM.gumbel(size=NOISY.shape)).argmax(-1)


def log_softmax(logits):
    wide = logits.astype(np.float64)
    return wide - np.logaddexp.reduce(wide, -1, keepdims=True)


def of_chosen(logits):
    return np.take_along_axis(log_softmax(logits), CHOSEN[..., None], -1)[..., 0].astype(np.float32)


@pytest.fixture
def judge(compare, tmp_path):
    def call(name, target, golden, config=None, **beside):
        folders = (write_npy(tmp_path / side, {name: each, **beside}) for side, each in (("t", target), ("g", golden)))
        return compare(*folders, config)

    return call


@pytest.mark.parametrize("scale", [1.00001, 2, 40])
def test_the_measures_are_those_of_the_softmax(judge, sql, scale):
    target = (LOGITS * scale).astype(np.float32) + np.float32(scale > 1.5) * (NOISY - LOGITS) * 10
    [row] = judge("logits", target, LOGITS, input_ids=CHOSEN).tensors.query("name == 'logits'").itertuples()
    ours, theirs = log_softmax(target), log_softmax(LOGITS)
    kl = (np.exp(theirs) * (theirs - ours)).sum(-1)
    gap = np.take_along_axis((ours - theirs)[:, :-1], CHOSEN[:, 1:, None], -1)
    assert row.softmax_kl == pytest.approx(kl.mean(), rel=1e-2)
    assert row.top_agreement == (ours.argmax(-1) == theirs.argmax(-1)).mean()
    assert row.logprob_gap == pytest.approx(np.abs(gap).mean(), rel=2e-2)
    assert row.importance_ratio == pytest.approx(np.exp(gap).mean(), rel=1e-3)
    [token] = sql("FROM tokens WHERE sequence = 2 AND position = 7")
    assert (token["token"], token["kl"]) == (CHOSEN[2, 8], pytest.approx(kl[2, 7], rel=0.05))


def test_the_summary_shows_them(judge, cli, tmp_path, in_process):
    judge("logits", LOGITS.astype(np.float16), LOGITS)
    assert " per token; the top token agrees at " in cli("compare", tmp_path / "t", tmp_path / "g", *in_process).out


def test_other_names_are_declared(judge):
    assert judge("scores", LOGITS * 2, LOGITS).tensors.softmax_kl.isna().all()
    assert judge("scores", LOGITS * 2, LOGITS, {"logits": "sco*"}).tensors.softmax_kl[0] > 0.1


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (LOGITS / 0.7, "as by a temperature of 0.700 times the golden's"),
        (LOGITS + normal(4, 64, 1, seed=2), "which changes no probability"),
    ],
    ids=["temperature", "shift"],
)
def test_a_temperature_and_a_shift_are_named(judge, target, words):
    assert words in judge("logits", target, LOGITS).first_fault.detail


@pytest.mark.parametrize(
    ("name", "loose", "tight"),
    [
        ("softmax_kl", 1e-2, 1e-4),
        ("top_agreement", 0.9, 0.999),
        ("logprob_gap", 0.1, 0.01),
        ("importance_ratio", 0.1, 1e-5),
    ],
)
def test_each_can_be_a_limit(judge, name, loose, tight):
    for limit, verdict in (loose, "pass"), (tight, "fail"):
        rules = {"overrides": [{"match": "logits", name: limit}]}
        assert judge("logits", NOISY, LOGITS, {"rules": rules}, input_ids=CHOSEN).verdict == verdict


@pytest.mark.parametrize(("by", "check"), [(0, None), (3, "distribution")])
def test_an_offset_that_all_logits_share_hides_no_wrong_top(judge, by, check):
    logits = 3 * normal(2, 32, 2000) - 80
    target = np.where(logits == logits.max(-1, keepdims=True), logits - by, logits).astype(BF16).astype(np.float32)
    result = judge("logits", target, logits)
    assert (result.verdict, result.tensors.failed_check.dropna().tolist()) == (
        "fail" if by else "pass",
        [check] * bool(by),
    )


def test_logits_of_other_tokens_are_no_shift(judge):
    offsets = 30 * normal(4, 64, 1, seed=2)
    assert "shifted" not in judge("logits", np.roll(LOGITS + offsets, 1, 1), LOGITS + offsets).first_fault.detail


@pytest.mark.parametrize("where", [np.s_[:0], np.s_[7], np.s_[:, -2:]], ids=["none", "a sequence", "the last tokens"])
def test_a_drift_in_a_part_of_the_batch_is_found(judge, where):
    golden = -np.abs(normal(64, 128))
    result = judge("logprobs", lowered(golden + 0.04 * np.expm1(golden) * normal(64, 128, seed=1), where, 0.1), golden)
    assert result.verdict == ("fail" if golden[where].size else "pass")


def test_a_limit_that_cannot_be_measured_does_not_pass(judge):
    result = judge("hidden", NOISY, LOGITS, {"rules": {"overrides": [{"match": "hidden", "softmax_kl": 1}]}})
    assert (result.verdict, "have no measure for" in result.problems[0]) == ("incomplete", True)


@pytest.mark.parametrize(
    "form", [of_chosen, lambda logits: log_softmax(logits).astype(np.float32)], ids=["chosen", "all"]
)
def test_log_probabilities_may_be_as_far_off_as_bfloat16_makes_them(judge, form):
    result = judge("logprobs", form(NOISY), form(LOGITS))
    assert (result.verdict, result.tensors.allowance[0]) == ("pass", "log_probabilities")
    assert judge("logprobs", form(NOISY), form(LOGITS), {"rules": {"precision": "float32"}}).verdict == "fail"
    assert judge("logprobs", form(NOISY / 1.1), form(LOGITS)).verdict == "fail"


def lowered(values, where, by):
    values[where] -= by
    return values


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (of_chosen(NOISY / 1.05), "as at a higher temperature"),
        (of_chosen(NOISY / 0.95), "as at a lower temperature"),
        (of_chosen(LOGITS) + 0.03, "nearly every token is likelier in the target"),
        (of_chosen(NOISY) + 0.03, "off"),
        (lowered(of_chosen(NOISY), (2, 5), 1.5), "1.5 at most"),
        (of_chosen(LOGITS + 8 * (NOISY - LOGITS)), "off"),
    ],
    ids=["hotter", "colder", "renormalised", "drifted", "one token", "noisier"],
)
def test_a_fault_is_still_found_in_log_probabilities(judge, target, words):
    assert words in judge("logprobs", target, of_chosen(LOGITS)).first_fault.detail


@pytest.mark.parametrize(("mask", "verdict"), [("response_mask", "pass"), ("padding_mask", "fail")])
def test_only_a_mask_of_real_tokens_leaves_the_others_out(judge, mask, verdict):
    is_real = np.arange(64) < np.array([[64], [40], [50], [30]])
    assert (
        judge("logprobs", np.where(is_real, of_chosen(NOISY), -np.inf), of_chosen(LOGITS), **{mask: is_real}).verdict
        == verdict
    )
