"""What a pass rests on: the model's results were checked, and what was left out is named."""

import json
from itertools import pairwise

import numpy as np
import pytest

from tests.ascend.graphs import Model, laid, write_golden, write_op
from tests.dumps import forward, normal, rows_of, write_msprobe, write_npy
from tests.formats.atb_dumps import model, write_round
from tests.formats.sglang_dumps import Dumper

X = normal(4, 8)
SIDES = pytest.mark.parametrize("short", ["target", "golden"])
WORDS = [first + second for first in "bcdfghjklm" for second in "aeiou"]


@pytest.fixture
def cut(tmp_path, compare):
    """Compares a whole run with one that lacks some of its items. `short` is the side that lacks them."""

    def call(write, items, lacked, short="target", **keywords):
        folder = tmp_path / f"pair{len(list(tmp_path.iterdir()))}"
        for side in "target", "golden":
            write(folder / side, {name: item for name, item in items.items() if side != short or name not in lacked})
        return compare(folder / "target", folder / "golden", **keywords)

    return call


@pytest.fixture
def mapping(tmp_path):
    def write(text):
        (tmp_path / "mapping.yaml").write_text(text)
        return tmp_path / "mapping.yaml"

    return write


def problem(result):
    assert result.verdict == "incomplete"
    return " ".join(result.problems)


def said(output):
    return " ".join(output.out.split())


def arrays(names):
    return {name: normal(4, 8, seed=seed) for seed, name in enumerate(names)}


def chain(names):
    values = [normal(4, 8, seed=seed) for seed in range(len(names) + 1)]
    return {name: forward([values[at]], values[at + 1]) for at, name in enumerate(names)}


def backward(ops):
    gradient = {"input": [X], "output": [X * 2]}
    return {name.replace("forward", "backward"): gradient for name in reversed(ops)}


BLOCKS = chain([f"Module.h.{n}.Block.forward.0" for n in range(24)])
RESULT = BLOCKS["Module.h.23.Block.forward.0"]["output"][0]
PARTS = [f"model.layers.{n}.{part}" for n in range(24) for part in ("attn", "mlp")]


@SIDES
@pytest.mark.parametrize(
    ("names", "inner"),
    [
        ([f"{n:03}_{word}" for n, word in enumerate(WORDS)], np.s_[20:23]),
        ([*PARTS, "model.layers.24.attn", "model.layers.24.mlp"], np.s_[20:23]),
        (["embed", *PARTS, "final_norm", "logits"], np.s_[20:23]),
        ([*WORDS[:-1], "output"], np.s_[20:23]),
        (WORDS, np.s_[:0]),
    ],
    ids=["counted", "layers", "layers and a head", "a named result", "no order"],
)
def test_loose_files_that_stop_early(cut, short, names, inner):
    for count in 1, 5:
        assert "The model's results" in problem(cut(write_npy, arrays(names), names[-count:], short))
    assert cut(write_npy, arrays(names), names[inner], short).verdict == "pass"


@SIDES
@pytest.mark.parametrize(
    ("lacked", "verdict"),
    [
        (["loss"], "incomplete"),
        (["logits"], "incomplete"),
        (["attention_mask", "rope", "attn_out"], "pass"),
        (["model.layers.23.attn.scores"], "pass"),
    ],
)
def test_loose_files_beside_the_results(cut, short, lacked, verdict):
    assert cut(write_npy, arrays({*PARTS, "logits", "loss", *lacked}), lacked, short).verdict == verdict


@SIDES
@pytest.mark.parametrize(
    ("names", "lacked", "verdict"),
    [
        (WORDS[::-1], WORDS[:1], "incomplete"),
        (WORDS[::-1], WORDS[-3:], "pass"),
        ([*WORDS[::-1], "input_ids"], ["input_ids"], "pass"),
        (["logits", *WORDS[::-1]], ["logits"], "incomplete"),
    ],
)
def test_keys_in_the_order_of_execution(cut, short, names, lacked, verdict):
    def write(folder, values):
        folder.mkdir(parents=True)
        np.savez(folder / "run.npz", **values)

    assert cut(write, arrays(names), lacked, short).verdict == verdict


@SIDES
def test_a_dump_that_stops_early_stays_incomplete_when_judged_again(cut, short, cli, mapping, tmp_path):
    last = list(BLOCKS)[-1]
    assert f"The {short} ends before" in problem(cut(write_msprobe, BLOCKS, [last], short))
    assert cli("judge").code == 3
    (tmp_path / "any.yaml").write_text("rules: {max_unpaired: 1}")
    waived = cli("judge", "--config", tmp_path / "any.yaml")
    assert (waived.code, "results were not checked" in said(waived)) == (0, True)
    assert cut(write_msprobe, BLOCKS, list(BLOCKS)[-3:-1], short).verdict == "pass"
    assert cut(write_msprobe, BLOCKS, [last], short, mapping=mapping(f"ignore: {last}")).verdict == "pass"
    assert "mapping ignores results of the model" in said(cli("judge"))


@SIDES
def test_the_ends_of_both_passes(cut, short):
    seed = {"Torch.ones_like.0.forward": forward([X], np.ones_like(X))}
    ops = BLOCKS | seed | backward(BLOCKS)
    for block, phases, verdict in (
        (23, ["forward", "backward"], "incomplete"),
        (0, ["backward"], "incomplete"),
        (7, ["forward", "backward"], "pass"),
        (0, ["forward", "backward"], "pass"),
    ):
        lacked = [f"Module.h.{block}.Block.{phase}.0" for phase in phases]
        assert cut(write_msprobe, ops, lacked, short).verdict == verdict, lacked


@SIDES
def test_a_forward_op_that_one_side_runs_again_in_its_backward_pass(cut, short):
    ops = list((BLOCKS | backward(BLOCKS)).items())
    ops.insert(30, ("Module.h.17.Block.forward.1", BLOCKS["Module.h.17.Block.forward.0"]))
    assert cut(write_msprobe, dict(ops), ["Module.h.17.Block.forward.1"], short).verdict == "pass"


@SIDES
@pytest.mark.parametrize(
    ("op", "output", "verdict"),
    [
        ("Tensor.item.0.forward", 1.5, "pass"),
        ("Tensor.to.0.forward", RESULT.astype("f2"), "pass"),
        ("Tensor.__getitem__.0.forward", RESULT[-1], "pass"),
        ("Torch.isnan.0.forward", np.isnan(RESULT), "pass"),
        ("Distributed.all_reduce.0.forward", RESULT, "pass"),
        ("Module.DistributedDataParallel.forward.0", RESULT, "pass"),
        ("Torch.tanh.0.forward", np.tanh(RESULT), "incomplete"),
        ("Module.Model.forward.0", RESULT, "incomplete"),
    ],
)
def test_one_more_op_at_the_end(cut, short, op, output, verdict):
    assert cut(write_msprobe, BLOCKS | {op: forward([RESULT], output)}, [op], short).verdict == verdict


@pytest.mark.parametrize(("output", "verdict"), [(RESULT, "pass"), (RESULT * 2, "incomplete")])
def test_a_root_of_another_class_that_returns_a_compared_tensor(tmp_path, compare, output, verdict):
    target = write_msprobe(tmp_path / "t", BLOCKS | {"Module.Port.forward.0": forward([X], output)})
    golden = write_msprobe(tmp_path / "g", BLOCKS | {"Module.Model.forward.0": forward([X], RESULT)})
    assert compare(target, golden).verdict == verdict


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([RESULT, None], [RESULT, X], "pass"),
        ([{"logits": RESULT}], [{"logits": RESULT, "cache": X}], "pass"),
        ([{"logits": RESULT}], [{"logits": RESULT, "loss": X}], "incomplete"),
        ([RESULT], [RESULT, X], "incomplete"),
        ([None], [RESULT], "incomplete"),
    ],
)
def test_more_outputs_of_the_last_op(tmp_path, compare, ours, theirs, verdict):
    sides = (
        write_msprobe(tmp_path / side, BLOCKS | {"Module.Model.forward.0": {"input_args": [X], "output": output}})
        for side, output in (("t", ours), ("g", theirs))
    )
    assert compare(*sides).verdict == verdict


@SIDES
@pytest.mark.parametrize(("parent", "verdict"), [(None, "incomplete"), ("Module.h.23.Block.forward.0", "pass")])
def test_a_loss_before_other_ops(cut, short, parent, verdict):
    def write(folder, ops):
        write_msprobe(folder, ops, parents={loss: parent})

    ops, loss = list(BLOCKS.items()), "Module.criterion.FocalLoss.forward.0"
    ops.insert(23, (loss, forward([X], X[0, :1])))
    assert cut(write, dict(ops), [loss], short).verdict == verdict


def write_device(folder, values):
    for task, (name, value) in enumerate(values.items()):
        write_op(folder, name, [value], task=task)


@SIDES
def test_an_ascend_dump_without_its_softmax(tmp_path, compare, cut, short):
    values = arrays([*WORDS[:20], "softmax"])
    assert "softmax" in problem(cut(write_device, values, ["softmax"], short))
    assert cut(write_device, values, [WORDS[4]], short).verdict == "pass"
    lacking = {name: values[name] for name in WORDS[:20]}
    write_device(tmp_path / "t", lacking if short == "target" else values)
    assert "softmax" in problem(
        compare(tmp_path / "t", write_golden(tmp_path / "g", values if short == "target" else lacking))
    )


@pytest.mark.parametrize(("lacked", "verdict"), [("head", "incomplete"), (WORDS[5], "pass")])
def test_a_graph_whose_golden_lacks_one_of_its_outputs(tmp_path, compare, lacked, verdict):
    graph = Model(tmp_path / "t").add(WORDS[0], "Data", dump=laid(X, "ND"))
    graph.add("head", "Head", [WORDS[0]], dump=laid(X, "ND"))
    for before, name in pairwise(WORDS[:20]):
        graph.add(name, "Block", [before], dump=laid(X, "ND"))
    golden = write_golden(tmp_path / "g", {name: X for name in ["head", *WORDS[:20]] if name != lacked})
    result = compare(graph.folder, golden, fusion_rules=graph.rules())
    assert (result.verdict, "mapping" in str(result.problems)) == (verdict, False)


@SIDES
@pytest.mark.parametrize("prefix", ["grad__", "grad__param__"])
def test_sglangs_last_gradient(cut, short, prefix):
    def write(folder, values):
        dump = Dumper(folder)
        for name, value in values.items():
            dump(name, value)

    names = [*WORDS[:12], *(prefix + word for word in WORDS[:12])]
    assert names[-1] in problem(cut(write, arrays(names), names[-1:], short))
    assert cut(write, arrays(names), names[4:5], short).verdict == "pass"
    assert cut(write, arrays(names), names[16:17], short).verdict == ("pass" if prefix == "grad__" else "incomplete")


def test_a_capture_that_lacks_its_last_op(tmp_path, compare):
    torch = pytest.importorskip("torch")
    from tensordrift import capture

    network = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(12)))
    for side in "tg":
        with capture(network, tmp_path / side), torch.no_grad():
            network(torch.from_numpy(X))
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"
    [path] = (tmp_path / "t").rglob("capture.json")
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"ops": manifest["ops"][:-1]}))
    assert "The target ends before" in problem(compare(tmp_path / "t", tmp_path / "g"))
    assert "The golden ends before" in problem(compare(tmp_path / "g", tmp_path / "t"))


@SIDES
@pytest.mark.parametrize(("value", "verdict"), [(np.nan, "incomplete"), (-np.inf, "pass"), (1, "pass")])
def test_an_unpaired_tensor_that_holds_nan(cut, short, cli, mapping, value, verdict):
    odd, name = np.where(X > 1, np.float32(value), X), "Module.h.9.Block.forward.0"
    assert cut(write_msprobe, BLOCKS | {name: forward([X], odd)}, [name], short).verdict == verdict
    values = arrays(PARTS) | {PARTS[9]: odd}
    result = cut(write_npy, values, [PARTS[9]], short)
    assert (result.verdict, cli("judge", "--json").json["verdict"]) == (verdict, verdict)
    assert np.isnan(rows_of(result)[PARTS[9]]._asdict()[f"{short}_norm"])  # the side that lacks it
    assert cut(write_npy, values, [PARTS[9]], short, mapping=mapping(f"ignore: {PARTS[9]}")).verdict == "pass"


def write_ranks(folder, ranks, group=()):
    record = forward([X], X) | {"input_kwargs": {"group": {"type": "torch.ProcessGroup", "group_ranks": list(group)}}}
    ops = {"Distributed.broadcast.0.forward": record} if group else {"Module.a.A.forward.0": forward([X], X)}
    for rank in ranks:
        write_msprobe(folder / f"step0/rank{rank}", ops)
    return folder


@pytest.mark.parametrize(
    ("ranks", "group", "lost"),
    [
        ([0, 1, 3], (), "2"),
        ([1, 2, 3], (), "0"),
        ([0, 1, 2], range(4), "3"),
        ([0, 1, 4, 5], (), "2-3"),
        ([0, 1, 2, 3], range(4), None),
        ([0, 8], (), None),
        ([0, 2, 4, 6], (), None),
        ([2, 3], range(4), None),
        ([5], (), None),
    ],
)
def test_ranks_that_no_dump_has(tmp_path, cli, in_process, ranks, group, lost):
    target, golden = (write_ranks(tmp_path / side, ranks, group) for side in "tg")
    for command in ("compare", target, golden), ("check", target):
        output = cli(*command, *in_process)
        assert (output.code, f"No dump has rank {lost}," in said(output)) == ((3, True) if lost else (0, False))
        assert ("of a run that had more" in said(output)) == (len(ranks) > 1 and not lost and ranks != [*group])
        assert cli("judge").code == output.code
        assert cli(*command, *in_process, "--rank", *ranks).code == cli("judge").code == 0


def test_a_gap_in_the_ranks_is_closed_by_a_merge(tmp_path, compare, cli):
    first, second = (write_ranks(tmp_path / host, ranks) for host, ranks in (("a", [0, 1, 3]), ("b", [2])))
    runs = compare(first, first), compare(second, second)
    assert runs[0].verdict == "incomplete"
    assert cli("merge", *(run.run_id for run in runs), "--direct").code == 0


def test_a_rank_that_one_step_lacks_on_both_sides(tmp_path, compare):
    dump = write_npy(tmp_path / "t", dict.fromkeys(["step0/rank0/x", "step0/rank1/x", "step1/rank0/x"], X))
    assert "rank 1 of step 1" in problem(compare(dump, dump))
    assert compare(dump, dump, steps=[0]).verdict == "pass"


@pytest.mark.parametrize(("devices", "verdict"), [([1, 2], "pass"), ([1, 2, 4], "incomplete")])
def test_devices_need_not_count_from_0(tmp_path, compare, devices, verdict):
    for device in devices:
        write_round(tmp_path / "t", model(np.float32), task="statistics", process=f"{device}_7")
    assert compare(tmp_path / "t", tmp_path / "t").verdict == verdict


def test_what_a_path_leaves_out_is_named(tmp_path, cli, in_process):
    places = {f"step{step}/rank{rank}/x": X for step in range(3) for rank in range(2)}
    target, golden = (write_npy(tmp_path / side, places) for side in "tg")
    output = cli("compare", target / "step1/rank0", golden, *in_process)
    assert output.code == 0
    assert "step 0, 2 of the golden was left out" in said(output)
    assert "rank 1 of the golden was left out" in said(output)
    assert "step 0-1 of the target was left out" in said(cli("compare", target, golden / "step2", *in_process))
    for sides in (target, golden), (target / "step1", golden / "step2"):
        assert "left out" not in said(cli("compare", *sides, *in_process))


@pytest.mark.parametrize(
    ("lacking", "shape", "code", "words"),
    [
        (range(2, 20), [4, 8], 3, "18 of 24 outputs were skipped for lack of data"),
        ([23], [4, 8], 3, "results were skipped for lack of data"),
        ([3, 4], [4, 8], 0, "Left out 2 tensors skipped for lack of data"),
        ([23], [0, 8], 0, "agrees with the golden"),
    ],
)
def test_tensors_with_no_statistics(tmp_path, cli, in_process, lacking, shape, code, words):
    blank = {"type": "torch.Tensor", "dtype": "torch.float8_e4m3fn", "shape": shape, "Max": None, "Min": None}
    ops = BLOCKS | {list(BLOCKS)[at]: forward([X], blank) for at in lacking}
    dump = write_msprobe(tmp_path / "t", ops, mode="statistics")
    output = cli("compare", dump, dump, *in_process)
    assert (output.code, words in said(output)) == (code, True)
    assert cli("check", dump, *in_process).code == (3 if len(lacking) > 12 else 0)


def test_a_mapping_that_ignores_most_says_so_in_the_headline(tmp_path, cli, in_process, mapping):
    dump = write_npy(tmp_path / "t", arrays([*PARTS, "logits"]))

    def run(pattern):
        return cli("compare", dump, dump, "--mapping", mapping(f"ignore: '{pattern}'"), *in_process)

    most, few, everything = run("model.*"), run("*.3.mlp"), run("*")
    assert (most.code, few.code, everything.code) == (0, 0, 3)
    assert most.out.startswith("PASS: no fault found, but 48 of 49 tensors were left out")
    assert few.out.startswith("PASS: the target agrees")
    assert "Left out 1 tensor ignored by the mapping" in said(few)
    assert "the mapping ignores every tensor" in said(everything)


@pytest.mark.parametrize("ranks", [1, 2])
def test_shards_are_suggested_only_for_several_ranks(tmp_path, cli, in_process, ranks):
    target = write_npy(tmp_path / "t", {f"rank{rank}/x": X[:2] for rank in range(ranks)})
    output = cli("compare", target, write_npy(tmp_path / "g", {"x": X}), *in_process)
    assert ("--shards auto" in said(output)) == (ranks > 1)
