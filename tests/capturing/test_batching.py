"""The same samples in other calls and rows: decoding, padding, packing and micro-batches, with no flag."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import tensordrift
from tests.capturing.decoder import LENGTHS, NEW, SPARE, TEXTS, Decoder, generate, greedy, packed, padded, run, train

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
ATTENDED = "Module.layers.{}.attn.o_proj.Linear.forward.0"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def golden(tmp_path):
    return tmp_path / "golden"


@pytest.fixture
def notes(sql):
    return lambda: " ".join(sql("SELECT notes FROM runs ORDER BY started_at")[-1]["notes"])


def assert_whole_pass(result):
    assert (result.verdict, set(result.counts) - {"identical", "ok", "skipped"}) == ("pass", set()), result
    assert result.tensors.set_index("name").status["Module.lm_head.Linear.forward.0.output.0"] in ("ok", "identical")


@DTYPES
@pytest.mark.parametrize("as_steps", [False, True])
def test_decoding_passes_against_one_pass(compare, target, golden, notes, dtype, as_steps):
    run(golden, padded(generate(target, Decoder(dtype), as_steps=as_steps)))
    assert_whole_pass(compare(target, golden))
    assert f"{sum(LENGTHS) + len(LENGTHS) * (NEW - 1)} tokens of 4 sequences, from the target's 6 calls" in notes()
    assert_whole_pass(compare(golden, target))


def test_decoding_passes_against_another_in_steps_and_in_another_order(compare, target, golden):
    generate(target, Decoder(), as_steps=True)
    generate(golden, Decoder(), TEXTS[::-1])
    assert_whole_pass(compare(target, golden))


def static_mask(_, inputs, __):
    seen = nn.functional.pad(inputs["attention_mask"], (0, SPARE))[:, None, None]
    inputs["attention_mask"] = torch.where(seen > 0, 0, -1e9).expand(-1, 1, inputs["input_ids"].shape[1], -1)


def embedded_prompt(model, inputs, turn):
    if not turn:
        inputs["inputs_embeds"] = model.embed.weight[inputs.pop("input_ids")]


def test_a_static_cache_passes(compare, target, golden):
    run(golden, padded(generate(target, Decoder(), before=static_mask)))
    assert_whole_pass(compare(target, golden))


def test_an_embedded_prompt_is_known_in_any_precision(compare, target, golden, notes):
    generate(
        target,
        Decoder(torch.bfloat16),
        TEXTS[::-1],
        before=embedded_prompt,
        choose=lambda _, n: torch.full((4,), n + 1),
    )
    generate(golden, Decoder(), before=embedded_prompt, choose=lambda _, n: torch.full((4,), n + 1))
    assert (compare(target, golden).verdict, "tokens of 4 sequences" in notes()) == ("pass", True)


def test_decoding_with_no_cache_passes(compare, target, golden):
    texts = generate(target, Decoder())
    run(golden, *(padded([text[: turn - NEW] for text in texts], "left") | {"keep": 1} for turn in range(NEW)))
    assert_whole_pass(compare(target, golden))
    assert_whole_pass(compare(golden, target))


def test_a_prompt_in_chunks_passes(compare, target, golden):
    ids, mask = padded(TEXTS, "left").values()
    chunks = ({"input_ids": ids[:, at : at + 4], "attention_mask": mask[:, : at + 4]} for at in (0, 4, 8))
    assert_whole_pass(compare(run(target, *chunks), run(golden, padded(TEXTS))))


BATCHES = {
    "left": [padded(TEXTS[::-1], "left")],
    "packed": [packed(TEXTS)],
    "singly": [padded([text]) for text in TEXTS],
    "pairs": [packed(TEXTS[2:]), padded(TEXTS[:2], "left")],
}


@DTYPES
@pytest.mark.parametrize("name", BATCHES)
def test_another_batching_passes(compare, target, golden, dtype, name):
    assert_whole_pass(compare(run(target, *BATCHES[name], model=Decoder(dtype)), run(golden, padded(TEXTS))))


def overwrite_a_slot(model, _, turn):
    if turn == 3:
        values = model.layers[1].attn.values
        values[2, :, -1] = -8 * values[2, :, -4]


def count_the_pads(_, inputs, turn):
    if turn:
        inputs["position_ids"] = torch.full_like(inputs["input_ids"], inputs["attention_mask"].shape[1] - 1)


@DTYPES
@pytest.mark.parametrize(
    ("plant", "layer", "words"),
    [
        (overwrite_a_slot, 1, ["first in sequence 2, position 9", "look at what the cache holds"]),
        (count_the_pads, 0, ["gave sequence 0, position 5 the position 11, and the golden 5"]),
    ],
)
def test_a_fault_in_decoding_is_named_with_its_token(compare, target, golden, dtype, plant, layer, words):
    run(golden, padded(generate(target, Decoder(dtype), before=plant)))
    fault = compare(target, golden).first_fault
    assert fault.op == ATTENDED.format(layer)
    assert all(each in fault.detail for each in words), fault.detail


@DTYPES
@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (
            {"input_ids": padded(TEXTS, "left")["input_ids"]},
            "sequence 0-2; only those that lie after pads in the target's rows: attention sees the pads",
        ),
        (packed(TEXTS) | {"attention_mask": torch.ones(1, sum(LENGTHS))}, "packed texts see each other"),
    ],
    ids=["pads", "packed"],
)
def test_a_wrong_mask_is_named(compare, target, golden, dtype, batch, words):
    fault = compare(run(target, batch, model=Decoder(dtype)), run(golden, padded(TEXTS))).first_fault
    assert (fault.op, words in fault.detail) == (ATTENDED.format(0), True), fault.detail


def test_a_fault_in_every_sequence_is_not_put_down_to_the_batching(compare, target, golden):
    model = Decoder()
    model.layers[1].attn.o_proj.register_forward_pre_hook(lambda _, given: given[0].roll(1, -1))
    fault = compare(run(target, packed(TEXTS), model=model), run(golden, padded(TEXTS))).first_fault
    assert (fault.op, "only those" in fault.detail) == (ATTENDED.format(1), False)


def test_a_kernel_is_recomputed_over_all_of_its_calls(compare, target, golden):
    model = Decoder(torch.bfloat16)
    product = model.layers[1].mlp.up_proj
    product.forward = lambda x: nn.Linear.forward(product, x) * (1.03 if x.shape[1] == 1 else 1)
    run(golden, padded(generate(target, model)))
    fault = compare(target, golden).first_fault
    assert (fault.op, "check: local_error" in fault.detail) == ("Module.layers.1.mlp.up_proj.Linear.forward.0", True)


def with_twins(dtype, by):
    """Return a model whose tokens 1 and 2 are always the two best, and lie `by` apart."""
    model = Decoder(dtype)
    model.lm_head.bias = nn.Parameter(torch.tensor([0, 8 + by, 8] + [0] * 58).to(dtype))
    model.lm_head.weight.data[2] = model.lm_head.weight.data[1]
    return model


def second_at_turn_3(logits, turn):
    return greedy(logits, turn) + (turn == 3) * torch.tensor([0, 1, 0, 0])


def test_runs_that_part_at_a_near_tie_pass(compare, target, golden, notes):
    generate(target, with_twins(torch.bfloat16, -0.01))  # rounding leaves the twins equal, and the first is taken
    generate(golden, with_twins(torch.float32, -0.01))
    assert compare(target, golden).verdict == "pass"
    assert "sequence 0 agrees for 0 new tokens, then a near tie (margin 0.01, within the noise" in notes()


def test_a_parting_beyond_the_noise_is_a_fault(compare, target, golden):
    generate(target, with_twins(torch.bfloat16, 1), choose=second_at_turn_3)
    generate(golden, with_twins(torch.float32, 1))
    detail = compare(target, golden).first_fault.detail
    assert "sequence 1 agrees for 3 new tokens; at position 12 the target goes on with token 2" in detail
    assert "The target did not take its own best token" in detail


def test_a_sequence_that_one_side_lacks_is_named(compare, target, golden):
    result = compare(run(target, packed(TEXTS[:3])), run(golden, padded(TEXTS)))
    assert result.verdict == "incomplete"
    assert f"The target lacks 1 of the golden's sequences: row 3, which begins {TEXTS[3][0]} " in result.problems[0]


def test_a_decoding_that_stopped_early_is_incomplete(compare, target, golden):
    texts = generate(target, Decoder())
    result = compare(target, run(golden, padded([[*text, *TEXTS[3]] for text in texts])))
    assert (result.verdict, "Only the golden has the last 48 tokens" in result.problems[0]) == ("incomplete", True)


def test_unrelated_inputs_never_pass(compare, target, golden):
    others = [[61 - token for token in text] for text in TEXTS]
    assert compare(run(target, packed(others)), run(golden, padded(TEXTS))).verdict == "fail"


def test_it_can_be_turned_off(compare, target, golden):
    result = compare(run(target, packed(TEXTS)), run(golden, padded(TEXTS)), {"by_samples": False})
    assert result.verdict == "fail"


@pytest.mark.parametrize("scale", [1, 1.2])
def test_it_combines_with_a_mapping(compare, tmp_path, target, golden, scale):
    model = Decoder()
    for layer in model.layers:
        layer.add_module("ffn", layer._modules.pop("mlp"))
        vars(layer)["mlp"] = layer.ffn
    product = model.layers[1].ffn.down_proj
    product.forward = lambda x: nn.Linear.forward(product, x) * scale
    run(golden, padded(generate(target, model)))
    (mapping := tmp_path / "mapping.yaml").write_text("rename: [{target: ffn, golden: mlp}]")
    result = compare(target, golden, mapping=mapping)
    if scale == 1:
        assert_whole_pass(result)
    else:
        assert result.first_fault.op == "Module.layers.1.ffn.down_proj.Linear.forward.0"


@pytest.mark.parametrize("is_training", [False, True])
def test_images_are_known_by_their_values(compare, target, golden, is_training):
    images = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for folder, batches in (target, [[5, 0, 3], [2, 4, 1]]), (golden, [list(range(6))]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 16)).train(
            is_training
        )
        with tensordrift.capture(model, folder), torch.no_grad():
            for batch in batches:
                model(images[batch])
    fault = compare(target, golden).first_fault
    assert (fault and fault.op) == ("Module.1.BatchNorm2d.forward.0" if is_training else None)


@DTYPES
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, None),
        ({"loss": "undivided"}, "the target's loss is not divided"),
        ({"loss": "means"}, "a mean of means"),
        ({"zeroing": True}, "zero_grad() comes between the micro-batches"),
    ],
)
def test_accumulation_against_the_whole_batch(compare_only, target, golden, dtype, options, words):
    train(target, Decoder(dtype), [[0, 2], [3, 1]], **options)
    result = compare_only(target, train(golden, Decoder(), [range(4)]))
    if words:
        assert (len(result.faults), result.first_fault.kind) == (1, "optimizer")
        assert words in result.first_fault.detail
    else:
        assert (result.verdict, set(result.counts)) == ("pass", {"identical", "ok", "skipped"})


def test_inspect_shows_the_error_by_sequence_and_position(compare, cli, target, golden):
    run(golden, padded(generate(target, Decoder(), before=overwrite_a_slot)))
    found = cli("inspect", compare(target, golden).first_fault.tensor, "--json").json
    assert [error > 1e-3 for error in found["by_sequence"]] == [False, False, True, False]
    assert [at for at, error in enumerate(found["by_position"]) if error > 1e-3] == [9, 10, 11]


def test_the_view_of_tokens_holds_each_next_token(compare, sql, target, golden):
    texts = generate(target, Decoder(torch.bfloat16))
    run(golden, padded(texts))
    compare(target, golden)
    rows = sql("FROM tokens WHERE sequence = 1 ORDER BY position")
    expected = Decoder()(**padded(texts[1:2]))[0].log_softmax(-1)
    assert [(row["position"], row["token"]) for row in rows] == list(enumerate(texts[1][1:]))[LENGTHS[1] - 1 :]
    for row in rows:
        assert row["golden_logprob"] == pytest.approx(expected[row["position"], row["token"]].item(), abs=1e-5)


def test_a_weight_that_changes_between_calls_is_stored_again(compare, target, golden):
    for folder, change in (target, 0.5), (golden, 0):
        torch.manual_seed(0)
        model = nn.Linear(128, 128)
        with tensordrift.capture(model, folder), torch.no_grad():
            model(torch.ones(128))
            model.weight.data[3, 5] += change
            model(torch.ones(128))
    assert compare(target, golden).first_fault.tensor.endswith("forward.1.parameters.weight")


class Scorer(nn.Module):
    """Returns one thing about its decoder's logits: `what`, rightly or not."""

    def __init__(self, what, is_right=True):
        super().__init__()
        self.decoder, self.what, self.is_right = Decoder(), what, is_right

    def forward(self, input_ids, mask=None, labels=None):
        logits = self.decoder(input_ids, mask)
        if self.what == "pooled":
            weights = mask[..., None] if self.is_right else torch.ones_like(mask)[..., None]
            return (logits * weights).sum(1) / weights.sum(1)
        following = labels[:, 1:] if self.is_right else labels[:, :-1]
        reduction = "mean" if self.what == "loss" else "none"
        return nn.functional.cross_entropy(logits[:, :-1].mT, following, reduction=reduction)


def scored(folder, model, *batches):
    with tensordrift.capture(model, folder), torch.no_grad():
        for ids, mask in (padded(texts).values() for texts in batches):
            model(ids, mask, labels=ids.masked_fill(mask == 0, -100))  # nothing names the mask
    return folder


@pytest.mark.parametrize("what", ["pooled", "by token", "loss"])
@pytest.mark.parametrize("is_right", [True, False])
def test_a_result_that_has_no_row_for_each_token_is_checked(compare, target, golden, what, is_right):
    scored(target, Scorer(what, is_right), TEXTS[:3], TEXTS[3:])
    result = compare(target, scored(golden, Scorer(what), *([text] for text in TEXTS)))
    blamed = result.first_fault and result.first_fault.op
    assert (result.verdict, blamed) == (("pass", None) if is_right else ("fail", "Module.Scorer.forward.0")), result
