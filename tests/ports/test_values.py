"""--mapping auto on recorded arrays: each case is one way in which two ports differ."""

import re

import numpy as np
import pytest
import yaml

import tensordrift
from tensordrift.pipeline.request import Request
from tests.conftest import IN_PROCESS
from tests.dumps import BF16, forward, normal, rows_of, write_msprobe, write_npy
from tests.sharding import write_mlps

LAYERS, TOKENS, WIDTH = 5, 6, 24


def layers(fault=None, factor=1.2):
    """Return a run of a residual network, by (layer, part). `fault` is such a key; its layer may be None, for all."""
    x, found = normal(TOKENS, WIDTH), {}
    found[None, "embed"] = x
    for layer in range(LAYERS):

        def add(part, value, layer=layer):
            found[layer, part] = value * np.float32(factor if fault in ((layer, part), (None, part)) else 1)
            return found[layer, part]

        q, k, v = (add(part, x @ normal(WIDTH, WIDTH, seed=10 * layer + at) / 5) for at, part in enumerate("qkv", 1))
        x = add("out", x + add("mixed", np.tanh(q) * np.tanh(k) + v) / 2)
    found[None, "logits"] = x @ normal(WIDTH, 61, seed=99)
    return found


def plainly(run):
    return {part if layer is None else f"layers.{layer}.{part}": value for (layer, part), value in run.items()}


def renamed(run, name=lambda layer, part: f"h{layer}/{part}_out"):
    return {part.upper() if layer is None else name(layer, part): value for (layer, part), value in run.items()}


def counted(run):
    return {f"node_{3 + at}": value for at, value in enumerate(run.values())}


def padded_numbers(run):
    return renamed(run, lambda layer, part: f"block{layer + 1:03}.{part}")


def fused(run, heads=1):
    def one(layer):
        return np.concatenate([run[layer, part].reshape(TOKENS, heads, -1) for part in "qkv"], -1).reshape(TOKENS, -1)

    kept = {key: value for key, value in run.items() if key[1] not in "kv"}
    return renamed({(n, "qkv" if p == "q" else p): one(n) if p == "q" else value for (n, p), value in kept.items()})


def transposed(run):
    return renamed({key: value.T[None] for key, value in run.items()})


def padded_vocabulary(run):
    return renamed(run | {(None, "logits"): np.pad(run[None, "logits"], ((0, 0), (0, 3)))})


PORTS = {
    "renamed": renamed,
    "counted": counted,
    "padded numbers": padded_numbers,
    "fused": fused,
    "fused by head": lambda run: fused(run, heads=3),
    "transposed": transposed,
    "padded vocabulary": padded_vocabulary,
}


@pytest.fixture
def auto(tmp_path, compare):
    def call(target, golden, mapping="auto"):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        for side, arrays in ("target", target), ("golden", golden):
            with tensordrift.record(folder / side) as run:
                for name, array in arrays.items():
                    run.add(name, array)
        return compare(folder / "target", folder / "golden", mapping=mapping)

    return call


@pytest.fixture
def rules(saved):
    return lambda run: yaml.safe_load(saved(run).read_text())["tensors"]


def first_golden(run):
    return rows_of(run)[run.first_fault.tensor].golden_name


@pytest.mark.parametrize("port", PORTS)
def test_a_port_passes_by_a_rule_for_each_part_and_a_fault_is_named(port, auto, rules):
    golden = plainly(layers())
    healthy = auto(PORTS[port](layers()), golden)
    assert (healthy.verdict, len(rules(healthy)), set(healthy.counts)) == ("pass", 7, {"identical"})
    for layer in 0, 3, None:
        assert first_golden(auto(PORTS[port](layers((layer, "mixed"))), golden)) == f"layers.{layer or 0}.mixed"


@pytest.mark.parametrize("port", ["counted", "padded numbers", "fused by head"])
def test_the_golden_may_be_the_port(port, auto):
    assert auto(plainly(layers()), PORTS[port](layers())).verdict == "pass"
    assert auto(plainly(layers((2, "k"))), PORTS[port](layers())).first_fault.tensor == "layers.2.k"


@pytest.mark.parametrize("factor", [-1, 0, np.nan])
@pytest.mark.parametrize("layer", [0, 2, None])
def test_a_tensor_that_resembles_nothing_is_paired_all_the_same(layer, factor, auto):
    run = auto(renamed(layers((layer, "mixed"), factor)), plainly(layers()))
    assert run.first_fault.tensor == f"h{layer or 0}/mixed_out"


def test_a_part_of_a_fused_tensor_that_is_wrong_in_every_layer_is_paired(auto):
    run = auto(fused(layers((None, "v"), -1)), plainly(layers()))
    assert run.first_fault.tensor == "h0/qkv_out"


def test_tensors_that_only_look_alike_stay_apart_with_a_note(auto):
    def with_other_q(run):
        return renamed({key: value + (key[1] == "q") * normal(*value.shape, seed=7) / 3 for key, value in run.items()})

    healthy = auto(with_other_q(layers()), plainly(layers()))
    assert healthy.verdict == "pass"
    assert any(note.startswith("h0/q_out resembles the golden's layers.0.q") for note in healthy.notes)
    assert auto(with_other_q(layers((3, "v"))), plainly(layers())).first_fault.tensor == "h3/v_out"


def test_a_skipped_layer_is_no_other_numbering(auto):
    run = layers()
    short = {(n and n - (n > 2), part): value for (n, part), value in run.items() if n != 2}
    short[None, "logits"] = run[None, "logits"] * np.float32(1.01)
    assert auto(renamed(short), plainly(run)).verdict == "fail"


def test_the_coarser_side_must_be_covered_and_the_finer_need_not(auto):
    def with_others(arrays, seed):
        others = {f"{name}.inner{at}": normal(3, 5 + seed, seed=at) for name in arrays for at in range(2)}
        return {**dict(list(arrays.items())[:-1]), **others, **arrays}

    ours, theirs = renamed(layers()), plainly(layers())
    assert auto(with_others(ours, 1), theirs).verdict == "pass"
    assert auto(ours, with_others(theirs, 2)).verdict == "pass"
    both = auto(with_others(ours, 1), with_others(theirs, 2))
    assert (both.verdict, both.problems[0][:21]) == ("incomplete", "Too little was paired")


def test_a_run_that_stopped_early_is_incomplete(auto):
    whole, cut = plainly(layers()), dict(list(renamed(layers()).items())[:-7])
    assert [auto(cut, whole).verdict, auto(whole, cut).verdict] == ["incomplete"] * 2


def test_the_users_rules_come_first(auto, tmp_path):
    (path := tmp_path / "own.yaml").write_text("tensors: [{target: h1/q_out, golden: layers.1.k}]\nignore: ['h4/*']")
    run = auto(renamed(layers()), plainly(layers()), [path, "auto"])
    assert (run.first_fault.tensor, rows_of(run)["h4/v_out"].status) == ("h1/q_out", "skipped")
    assert not any("matched nothing" in note for note in run.notes)


def test_files_in_no_order_and_msprobes_dumps_pair_too(compare, tmp_path):
    def as_modules(run):
        values = list(run.values())
        return {
            f"Module.net.{layer or 0}.{part}.Layer.forward.0": forward([values[max(at - 1, 0)]], value)
            for at, ((layer, part), value) in enumerate(run.items())
        }

    golden = write_npy(tmp_path / "golden", plainly(layers()))

    def as_files(run):
        return renamed(run, lambda layer, part: f"h{layer}/{part.replace('mixed', 'attn')}")

    for name, write, port in ("npy", write_npy, as_files), ("msprobe", write_msprobe, as_modules):
        assert compare(write(tmp_path / name, port(layers())), golden, mapping="auto").verdict == "pass"
        run = compare(write(tmp_path / f"faulty {name}", port(layers((2, "mixed")))), golden, mapping="auto")
        assert first_golden(run) == "layers.2.mixed"


def test_a_file_that_is_cut_short_never_passes(compare, tmp_path):
    target = write_npy(tmp_path / "target", renamed(layers()))
    (cut := target / "h2/k_out.npy").write_bytes(cut.read_bytes()[:200])
    run = compare(target, write_npy(tmp_path / "golden", plainly(layers())), mapping="auto")
    assert (run.verdict, "cut short" in run.problems[0]) == ("incomplete", True)


def weights(name, order=range(3), experts=range(4), roles="qkv"):
    found = {}
    for layer, source in enumerate(order):
        found[name(f"{layer}.norm.weight")] = np.ones(WIDTH, np.float32)
        for part, role in zip("qkv", roles, strict=True):
            found[name(f"{layer}.{part}.weight")] = normal(WIDTH, WIDTH, seed=10 * source + "qkv".index(role))
        for expert, number in enumerate(experts):
            found[name(f"{layer}.experts.{expert}.weight")] = normal(8, WIDTH, seed=100 + 10 * source + number)
    return found


@pytest.mark.parametrize(
    ("mixed", "verdict"),
    [
        ({}, "pass"),
        ({"order": [1, 0, 2]}, "fail"),
        ({"order": [1, 2, 0]}, "fail"),
        ({"experts": [1, 2, 3, 0]}, "fail"),
        ({"roles": "qvk"}, "fail"),
    ],
)
def test_weights_alone_keep_their_order_and_their_roles(mixed, verdict, auto, rules):
    run = auto(weights("model.blocks.{}".format, **mixed), weights("layers.{}".format))
    assert (run.verdict, len(rules(run))) == (verdict, 5)


def test_a_result_that_is_off_is_no_lookalike_though_another_result_follows(auto):
    def with_heads(run, factor):
        more = {(None, name): normal(TOKENS, 9, seed=at) for at, name in enumerate(["boxes", "a", "b", "c", "d"])}
        return run | more | {(None, "boxes"): more[None, "boxes"] * np.float32(factor)}

    golden = plainly(with_heads(layers(), 1))
    assert auto(renamed(with_heads(layers(), 1)), golden).verdict == "pass"
    assert auto(renamed(with_heads(layers(), 1.1)), golden).first_fault.tensor == "BOXES"


def test_a_nightly_job_and_a_flow_take_the_word(cli, tmp_path):
    write_npy(tmp_path / "golden", plainly(layers()))
    write_npy(tmp_path / "night", renamed(layers()))
    job = {"name": "port", "target": "night", "golden": "golden", "mapping": "auto", "settings": IN_PROCESS}
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"jobs": [job]}))
    assert cli("nightly", tmp_path / "suite.yaml", "--direct").code == 0
    paths = {side: str(tmp_path / "golden") for side in ("target", "golden")}
    assert Request.of_flow(**paths, mapping=["auto"], shards=None).mapping == ("auto",)


def test_ordinary_tokens_that_are_wrong_do_not_hide_behind_a_massive_one(auto):
    def run(noise, fault=0.0):
        x, found = normal(16, 64), {}
        x[0] *= 200
        for layer in range(4):
            x = x + normal(16, 64, seed=layer + 1) * np.float32(0.3 - fault * (layer == 2))
            x = x + normal(16, 64, seed=layer + 9) * np.float32(noise)
            found[layer, "out"] = x.astype(BF16) if noise else x
        return found

    golden = plainly(run(0))
    assert auto(renamed(run(0.003)), golden).verdict == "pass"
    assert auto(renamed(run(0.003, fault=0.2)), golden).first_fault.tensor == "h2/out_out"


def test_two_graphs_with_the_same_steps_need_no_step(auto, rules):
    def graph(noise):
        found = {}
        for layer in range(3):
            heads = (normal(6, 32, seed=layer) + np.float32(noise) * normal(6, 32, seed=9)).reshape(6, 4, 8)
            found |= {
                (layer, "flat"): heads.reshape(6, 32),
                (layer, "heads"): heads,
                (layer, "out"): heads.swapaxes(0, 1),
            }
        return found

    run = auto(renamed(graph(1e-7)), plainly(graph(0)))
    assert (run.verdict, "steps" in str(rules(run))) == ("pass", False)


def test_any_text_in_a_name_survives_the_saved_mapping(auto, saved, compare, tmp_path):
    def odd(layer, part):
        return {"q": f"{layer}: '第 {part}' #x", "k": f"k*{layer}", "v": f"{{v}} {layer}"}.get(
            part, f"on/{layer}\n{part}"
        )

    run = auto(plainly(layers()), renamed(layers(), odd))
    assert (run.verdict, run.counts["identical"]) == ("pass", 17)
    [folder] = tmp_path.glob("*/target")
    assert compare(folder, folder.parent / "golden", mapping=saved(run)).counts == run.counts


def test_dumps_of_statistics_pair_by_name_with_a_note(compare, tmp_path):
    ops = {f"Module.net.{at}.Layer.forward.0": forward([], value) for at, value in enumerate(layers().values())}
    golden = write_msprobe(tmp_path / "golden", ops, mode="statistics")
    del ops["Module.net.3.Layer.forward.0"]
    run = compare(write_msprobe(tmp_path / "target", ops, mode="statistics"), golden, mapping="auto")
    assert (run.verdict, "needs the values" in run.notes[0]) == ("pass", True)


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        ({}, None),
        (
            {"tamper": lambda op, rank, output: output * np.float32(1.1 if (op, rank) == ("1.act.SwiGLU", 1) else 1)},
            "1.down",
        ),
        ({"unreduced": 0}, "0.down"),
    ],
)
def test_a_sharded_port_is_checked_by_its_first_rank_and_its_reduced_tensors(fault, op, compare, tmp_path):
    golden = write_mlps(tmp_path / "golden")
    for path in golden.rglob("*.json"):
        path.write_text(re.sub(r'(?<!"data_name": )"Module\.', '"Module.net.', path.read_text()))
    run = compare(write_mlps(tmp_path / "target", {"tp": 2}, **fault), golden, mapping="auto", shards="auto")
    assert run.first_fault.op.startswith(f"Module.layers.{op}") if op else run.verdict == "pass"
