"""Things that are lost, doubled or left from another run. However little it is, the run must not pass."""

import os
import shutil

import numpy as np
import pytest
import yaml

from tensordrift import InputError
from tests.ascend.graphs import write_golden, write_op
from tests.checkpoints.writers import write_indexed, write_safetensors
from tests.dumps import BF16, forward, normal, write_msprobe, write_npy
from tests.formats.atb_dumps import model, write_round
from tests.formats.sglang_dumps import Dumper
from tests.sharding import write_cut, write_mlps

X = normal(6, 8)
NAMES = [f"op{number}" for number in range(20)]


def problem(result):
    assert result.verdict == "incomplete"
    return " ".join(result.problems)


@pytest.mark.parametrize("side", ["target", "golden"])
@pytest.mark.parametrize("lines", [1, 3])
def test_atb_statistics_cut_at_the_end_of_a_line(tmp_path, compare, side, lines):
    sides = {name: write_round(tmp_path / name, model(BF16), task="statistics") for name in ("target", "golden")}
    assert compare(*sides.values()).verdict == "pass"
    file = sides[side] / "statistic.csv"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-lines]))
    assert f"The {side} ends before" in problem(compare(*sides.values()))


def test_atb_statistics_that_give_a_tensor_twice(tmp_path, compare):
    rounds = [write_round(tmp_path / str(wrong), model(BF16, wrong=wrong), task="statistics") for wrong in (0, 1, None)]
    target, faulty = (folder / "statistic.csv" for folder in rounds[:2])
    target.write_text(target.read_text() * 2)
    assert compare(target, rounds[2]).verdict == "pass"
    target.write_text(target.read_text() + faulty.read_text())
    assert "again, with other values" in problem(compare(target, rounds[2]))


def dump_values(folder, names=NAMES, **place):
    dump = Dumper(folder, **place)
    return [dump(name, X) for name in names]


def test_a_value_that_sglang_failed_to_save(tmp_path, compare):
    target, golden = dump_values(tmp_path / "t"), dump_values(tmp_path / "g")
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"
    target[7].unlink()
    assert "dump_index=8 is missing" in problem(compare(tmp_path / "t", tmp_path / "g"))
    for file in (*target[1::2], *golden[1::2]):  # a selection is no loss
        file.unlink(missing_ok=True)
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"


def test_a_loss_in_the_noise_run_is_none_of_the_target(tmp_path, compare):
    dump_values(tmp_path / "t"), dump_values(tmp_path / "g")
    dump_values(tmp_path / "noise")[7].unlink()
    assert compare(tmp_path / "t", tmp_path / "g", noise_run=tmp_path / "noise").verdict == "pass"


def test_two_runs_of_sglang_in_one_folder(tmp_path, compare):
    dump_values(tmp_path / "t"), dump_values(tmp_path / "g")
    again = Dumper(tmp_path / "t")
    again.index = 5
    again("op4", X * 2)
    assert "two runs" in problem(compare(tmp_path / "t", tmp_path / "g"))


def test_the_last_rank_of_sglang(tmp_path, compare):
    dump_values(tmp_path / "g"), dump_values(tmp_path / "t", rank=0, world=2)
    assert "rank 1" in problem(compare(tmp_path / "t", tmp_path / "g"))
    assert compare(tmp_path / "t", tmp_path / "g", ranks=[0]).verdict == "pass"
    dump_values(tmp_path / "t", rank=1, world=2)
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"


def write_device(folder):
    return [write_op(folder, name, [X], task=task) for task, name in enumerate(NAMES)]


def test_a_shortened_name_that_nothing_restores(tmp_path, compare):
    file, golden = write_device(tmp_path / "t")[3], write_golden(tmp_path / "g", dict.fromkeys(NAMES, X))
    file.rename(file.with_name("123"))
    assert "mapping.csv" in problem(compare(tmp_path / "t", golden))
    file.with_name("mapping.csv").write_text(f"123,{file.name}\n")
    assert compare(tmp_path / "t", golden).verdict == "pass"


def test_an_older_run_does_not_stand_in_for_a_step_of_the_newer(tmp_path, compare):
    for folder in ("g/20240101000000", "t/20240101000000", "t/20240102000000"):
        for step in "01":
            write_device(tmp_path / folder / "0/net/1" / step)
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"
    shutil.rmtree(tmp_path / "t/20240102000000/0/net/1/1")
    assert "missing rank 0 of step 1" in problem(compare(tmp_path / "t", tmp_path / "g"))


def test_steps_that_each_have_a_time_folder_are_all_compared(tmp_path, compare):
    for side in "tg":
        for step in "01":
            write_device(tmp_path / side / f"2024010{step}000000/0/net/1" / step)
    result = compare(tmp_path / "t", tmp_path / "g")
    assert (result.verdict, set(result.tensors.step)) == ("pass", {0, 1})
    for file in (tmp_path / "t/20240100000000/0/net/1/0").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "incomplete"


@pytest.mark.parametrize("shards", [None, "auto"])
def test_two_folders_for_one_step_and_rank(tmp_path, compare, shards):
    for folder, output in (("g", X), ("t/step0/rank0", X), ("t", X * 2)):
        write_msprobe(tmp_path / folder, {"Module.a.A.forward.0": forward([X], output)})
    assert compare(tmp_path / "t/step0", tmp_path / "g", shards=shards).verdict == "pass"
    with pytest.raises(InputError, match="same step and rank"):
        compare(tmp_path / "t", tmp_path / "g", shards=shards)


def test_one_of_many_ranks_that_stopped_early(tmp_path, compare):
    def write(side, rank, names):
        ops = {f"Module.{name}.A.forward.0": forward([X], X) for name in names}
        write_msprobe(tmp_path / side / f"step0/rank{rank}", ops)

    for rank in range(12):
        write("t", rank, NAMES[1:]), write("g", rank, NAMES[rank < 11 :])
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"
    shutil.rmtree(tmp_path / "t/step0/rank11")
    write("t", 11, NAMES[:1])
    assert "step 0, rank 11: 19 of the golden's 20" in problem(compare(tmp_path / "t", tmp_path / "g"))


def test_a_rank_of_copies_that_one_step_lacks(tmp_path, compare):
    sides = write_cut(tmp_path / "t", {"a": (X, [])}, {"dp": 2}), write_cut(tmp_path / "g", {"a": (X, [])})
    for side in sides:
        shutil.copytree(side / "step0", side / "step1")
    assert compare(*sides, shards="auto").verdict == "pass"
    shutil.rmtree(sides[0] / "step1/rank1")
    assert "rank 1" in problem(compare(*sides, shards="auto"))


@pytest.mark.parametrize(
    ("file", "size"),
    [
        ("t/step0/rank3/dump_tensor_data/Module.layers.0.act.SwiGLU.forward.0.input.0.pt", 300),
        ("g/step0/rank1/dump_tensor_data/Module.layers.0.down.RowParallel.forward.0.input.0.pt", None),
        ("g/step0/rank0/dump_tensor_data/Module.layers.0.down.local.Linear.forward.0.input.0.pt", 300),
        ("t/step0/rank1/dump_tensor_data/Module.layers.0.down.RowParallel.forward.0.output.0.pt", 300),
        ("g/step0/rank1/dump.json", None),
    ],
)
def test_a_piece_that_cannot_be_read_is_no_fault_of_the_others(tmp_path, compare, file, size):
    sides = write_mlps(tmp_path / "t", {"dp": 2, "tp": 2}, layers=1), write_mlps(tmp_path / "g", {"tp": 2}, layers=1)
    os.truncate(tmp_path / file, size) if size else os.unlink(tmp_path / file)
    assert file in problem(compare(*sides, shards="auto"))


def test_a_damaged_copy_in_the_golden(tmp_path, compare):
    Dumper(tmp_path / "t")("x", X)
    files = [Dumper(tmp_path / "g", rank, 2, tp=(rank, 2))("x", X, "t h # tp:replicated") for rank in (0, 1)]
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "pass"
    os.truncate(files[1], 100)
    assert "cut short" in problem(compare(tmp_path / "t", tmp_path / "g"))


def test_a_second_array_appended_to_a_file(tmp_path, compare):
    sides = [write_npy(tmp_path / side, {"x": X}) for side in "tg"]
    assert compare(*sides).verdict == "pass"
    for side, array in zip(sides, (X * 2, X), strict=True):
        with open(side / "x.npy", "ab") as file:
            np.save(file, array)
    assert "more than one array" in problem(compare(*sides))


def test_raw_files_that_are_empty(tmp_path, compare):
    sides, declared = [tmp_path / "t.bin", tmp_path / "g.bin"], {"raw_files": [{"dtype": "float32"}]}
    for content, verdict in ((X, "pass"), (X[:0], "incomplete")):
        for side in sides:
            content.tofile(side)
        assert compare(*sides, declared).verdict == verdict


def test_padding_hides_no_rows_of_a_weight(tmp_path, compare):
    mask, weight = np.array([[1, 1, 0], [1, 0, 0]]), normal(6, 8, seed=1)
    np.save(tmp_path / "mask.npy", mask)
    (mapping := tmp_path / "mapping.yaml").write_text(yaml.safe_dump({"padding": {"mask": "mask.npy"}}))

    def write(name, output, gradient):
        ops = {"Module.a.A.forward.0": forward([X], output), "Module.a.A.parameters_grad.0": {"weight": gradient}}
        return write_msprobe(tmp_path / name, ops)

    kept, golden = mask.reshape(6, 1).astype("f4"), write("g", X, weight)
    assert compare(write("healthy", X * kept, weight), golden, mapping=mapping).verdict == "pass"
    assert compare(write("faulty", X * kept, weight * kept), golden, mapping=mapping).verdict == "fail"


def test_a_numbered_file_of_a_checkpoint_with_no_index(tmp_path, cli, in_process):
    for number in 1, 2, 3:
        last = write_safetensors(tmp_path / f"a/model-0000{number}-of-00003.safetensors", {f"w{number}": X})
    for code in 0, 2:
        output = cli("checkpoint", tmp_path / "a", shutil.copytree(tmp_path / "a", tmp_path / str(code)), *in_process)
        assert (output.code, "2 of the 3 files" in output.err) == (code, bool(code))
        last.unlink(missing_ok=True)


@pytest.mark.parametrize(("copy", "code"), [(X, 0), (X * 2, 1), (X[:3], 3)], ids=["equal", "other values", "cut"])
def test_a_key_that_two_files_of_an_index_hold(tmp_path, cli, in_process, copy, code):
    target = write_indexed(tmp_path / "t", {"a": X, "b": copy}, {"b": X})
    assert cli("checkpoint", target, write_indexed(tmp_path / "g", {"a": X, "b": X}), *in_process).code == code
