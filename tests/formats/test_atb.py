import os
import random
import shutil

import ml_dtypes
import numpy as np
import pytest

from tensordrift.errors import InputError, UnreadableError
from tensordrift.formats.atb.rounds import read_round
from tensordrift.formats.atb.tensor_files import read_file, view_of
from tensordrift.formats.sheets import read_sheets
from tests.dumps import BF16, normal, rows_of, unpack_sample
from tests.formats.atb_dumps import model, write_bin, write_round

GOLDEN, HEALTHY, FAULTY = model(np.float32), model(BF16), model(BF16, wrong=2)
ACTIVATION = "2_Decoder_layer/0_Mlp/1_ActivationOperation"
TASKS = ["tensor", "statistics"]


@pytest.fixture
def golden(tmp_path):
    return write_round(tmp_path / "golden", GOLDEN, process="0_1")


@pytest.mark.parametrize("golden_task", TASKS)
@pytest.mark.parametrize("task", TASKS)
def test_the_innermost_wrong_op_is_blamed(tmp_path, compare, task, golden_task):
    for name, ops in ("healthy", HEALTHY), ("faulty", FAULTY):
        write_round(tmp_path / name, ops, task=task)
    write_round(tmp_path / "golden", GOLDEN, task=golden_task, process="0_1")
    healthy = compare(tmp_path / "healthy", tmp_path / "golden")
    assert (healthy.verdict, healthy.counts.keys() <= {"ok", "identical"}) == ("pass", True)
    assert set(healthy.tensors.evidence) == {"values" if task == golden_task == "tensor" else "statistics"}
    faulty = compare(tmp_path / "faulty", tmp_path / "golden")
    assert (faulty.verdict, faulty.first_fault.op) == ("fail", ACTIVATION)


@pytest.mark.parametrize("task", TASKS)
def test_we_read_what_msprobe_reads(tmp_path, compare, task):
    unpack_sample("atb", tmp_path)
    rows = rows_of(compare(tmp_path / task / "target", tmp_path / task / "golden"))
    [sheet] = read_sheets(str(next((tmp_path / task).glob("*.xlsx"))), "Target Data Name")
    columns = {"Target Max": "target_max", "Golden Min": "golden_min", "Golden Norm": "golden_norm"}
    if task == "tensor":
        columns |= {"Cosine": "cosine", "Euc Distance": "l2_dist", "Max Absolute Err": "max_abs_err"}
    measured = 0
    for theirs in (dict(zip(sheet.header, cells, strict=True)) for cells in sheet.rows):
        name = theirs["Target Data Name"].replace("input.", "before/intensor").replace("output.", "after/outtensor")
        assert "x".join(map(str, rows[name].shape)) == theirs["Target Data Shape"]
        if theirs["Target Max"] != "N/A":  # it does not follow pointers
            measured += 1
            ours = [getattr(rows[name], column) for column in columns.values()]
            assert ours == pytest.approx([float(theirs[heading]) for heading in columns], rel=1e-5)
    assert (len(sheet.rows), measured) == {"tensor": (45, 18), "statistics": (45, 45)}[task]


def test_ops_are_in_order_of_completion(golden, compare):
    rows = compare(golden, golden).tensors.drop_duplicates("op")
    inner = ["0_Mlp/0_LinearOperation", "0_Mlp/1_ActivationOperation", "0_Mlp", "1_ElewiseOperation/0_AddF32Kernel"]
    assert list(rows.op[1:5]) == [f"1_Decoder_layer/{name}" for name in inner]
    assert list(rows.op[rows.parent.isna()]) == ["0_WordEmbedding", *(f"{n}_Decoder_layer" for n in (1, 2, 10))]


def test_pointers_are_resolved(tmp_path, golden, compare):
    whole = write_round(tmp_path / "whole", GOLDEN, filter_level=0)
    assert compare(whole, golden).counts == {"identical": 54}
    unsaved = write_round(tmp_path / "unsaved", GOLDEN, filter_level=2)
    assert compare(unsaved, golden).counts == {"identical": 45, "skipped": 9}


def test_a_pointer_keeps_its_own_shape_and_may_lead_to_another(tmp_path):
    x = normal(4, 6)
    write_bin(tmp_path / "2_A/before/intensor0.bin", x)
    write_bin(tmp_path / "2_A/0_B/before/intensor0.bin", x, pointer="2_intensor0.bin")
    write_bin(tmp_path / "2_A/0_B/10_C/before/intensor0.bin", x, pointer="2_0_intensor0.bin", dims=(4, 2, 3))
    assert np.array_equal(read_round(str(tmp_path)).ops[0].tensors[0].view.read_all(), x.reshape(4, 2, 3))


@pytest.mark.parametrize(
    ("pointer", "cause"),
    [("7_intensor0.bin", "is missing"), ("../../x.bin", "is missing"), ("1_0_intensor0.bin", "point to each other")],
)
def test_a_pointer_that_leads_nowhere(tmp_path, golden, compare, pointer, cause):
    target = write_round(tmp_path / "target", GOLDEN)
    write_bin(target / "1_Decoder_layer/before/intensor0.bin", normal(12, 16), pointer=pointer)
    result = compare(target, golden)
    assert (result.verdict, cause in result.problems[0]) == ("incomplete", True)


def test_an_input_that_was_not_given_is_no_damage(tmp_path, golden, compare):
    target = write_round(tmp_path / "target", HEALTHY)
    for side in target, golden:
        write_bin(side / "0_WordEmbedding/before/intensor2.bin", normal(0), dtype=-1, dims=[""])
    result = compare(target, golden)
    assert (result.verdict, result.counts["skipped"]) == ("pass", 1)


def test_a_cut_or_lost_file_is_unreadable(tmp_path, golden, compare):
    file = write_round(tmp_path / "target", HEALTHY) / "0_WordEmbedding/after/outtensor0.bin"
    for size in (file.stat().st_size - 1, file.read_bytes().index(b"$End") + 7, 50, 3, 0, None):
        file.unlink() if size is None else os.truncate(file, size)
        result = compare(tmp_path / "target", tmp_path / "golden")
        assert (result.verdict, result.counts["unreadable"]) == ("incomplete", 1)
        assert f"outtensor0.bin: the file is {'missing' if size is None else 'cut short'}" in result.problems[0]


def test_cut_statistics_are_unreadable(tmp_path, golden, compare):
    file = write_round(tmp_path / "target", HEALTHY, task="statistics") / "statistic.csv"
    for size in (file.stat().st_size - 8, file.read_bytes().index(b"\n") + 1, 70, 10, 0):
        os.truncate(file, size)
        result = compare(tmp_path / "target", tmp_path / "golden")
        assert (result.verdict, result.counts["unreadable"]) == ("incomplete", 1)
        assert ("cut short" if size > 10 else "no column") in result.problems[0]


def test_statistics_as_a_spreadsheet_saves_them(tmp_path, compare):
    clean = write_round(tmp_path / "clean", HEALTHY, task="statistics") / "statistic.csv"
    text = "My run\n\n" + clean.read_text().replace(",", ";").replace(".", ",")
    (copy := tmp_path / "副本 1").mkdir()
    (copy / "statistic.csv").write_text(text, "utf-16", newline="\r\n")
    rows = compare(copy, clean).tensors
    assert (len(rows), list(rows.target_norm)) == (54, list(rows.golden_norm))


def test_devices_are_ranks_and_rounds_are_steps(tmp_path, compare):
    for device in 0, 1:
        for number in 0, 10:
            ops = FAULTY if (device, number) == (1, 10) else HEALTHY
            write_round(tmp_path / "t", ops, process=f"{device}_{90 + device}", number=number)
            write_round(tmp_path / "g", GOLDEN, process=f"{device}_{70 - device}", number=number)
    target, golden = tmp_path / "t/atb_dump_data", tmp_path / "g/atb_dump_data/data"
    fault = compare(target, golden).first_fault
    assert (fault.step, fault.rank, fault.op) == (10, 1, ACTIVATION)
    assert compare(target / "data/0_90", golden).verdict == "pass"
    assert compare(target / "data/1_91/0", golden / "0_70/10").verdict == "pass"
    shutil.rmtree(target / "data/1_91")
    assert "missing rank 1" in compare(target, golden).problems[0]
    write_round(tmp_path / "t", HEALTHY, process="0_5")
    with pytest.raises(InputError, match="more than one run"):
        compare(target, golden)


def test_the_path_of_a_copied_round_an_op_or_a_file(tmp_path, golden, compare):
    target = write_round(tmp_path / "t", FAULTY).rename(tmp_path / "3_copy")
    assert compare(target, golden).first_fault.op == ACTIVATION
    target = target.rename(tmp_path / "copy")
    (target / "statistic.csv").unlink()
    assert compare(target / "1_Decoder_layer", golden / "1_Decoder_layer").counts == {"ok": 17}
    np.save(tmp_path / "x.npy", GOLDEN[ACTIVATION][1][0])
    pointing = f"{ACTIVATION}/after/outtensor0.bin"
    assert [compare(side / pointing, tmp_path / "x.npy").verdict for side in (golden, target)] == ["pass", "fail"]


def test_an_extra_op_shifts_no_pair(tmp_path, golden, compare):
    ops = {op.replace("/1_Elewise", "/2_Elewise"): sides for op, sides in HEALTHY.items()}
    ops["2_Decoder_layer/1_TransposeOperation"] = [normal(3)], [normal(3)]
    result = compare(write_round(tmp_path / "target", ops), golden)
    assert (result.verdict, result.counts["only_target"], "only_golden" in result.counts) == ("pass", 2, False)


def test_other_prompts_are_no_fault_of_an_op(tmp_path, golden, compare):
    assert compare(write_round(tmp_path / "target", model(BF16, seed=1)), golden).first_fault.kind == "inputs_differ"


@pytest.mark.parametrize(
    ("code", "dtype"),
    [(1, "f2"), (2, "i1"), (3, "i4"), (4, "u1"), (11, "f8"), (12, "?"), (16, "c8"), (36, ml_dtypes.float8_e4m3fn)],
)
def test_dtypes_and_a_second_record_appended(tmp_path, code, dtype):
    array = np.abs(normal(3, 4) * 9).astype(dtype)
    file = write_bin(tmp_path / "x.bin", array, dtype=code)
    file.write_bytes(file.read_bytes() * 2)
    read = view_of(read_file(str(file))).read_all()
    assert (read.dtype, read.tolist()) == (array.dtype, array.tolist())


def test_packed_integers_are_bytes_and_other_small_types_are_refused(tmp_path):
    codes = np.arange(6, dtype=np.uint8)
    assert view_of(read_file(str(write_bin(tmp_path / "x.bin", codes, dtype=29, dims=(3, 4))))).shape == (6,)
    with pytest.raises(UnreadableError, match="float4_e2m1 cannot be read"):
        view_of(read_file(str(write_bin(tmp_path / "x.bin", codes, dtype=40, dims=(3, 4)))))


@pytest.mark.parametrize("dims", [(1, 3, 32, 16), (32, 48)])
def test_fractals_are_unpacked(tmp_path, dims):
    matrix = normal(32, 48).astype(np.float16)
    file = write_bin(tmp_path / "x.bin", matrix.reshape(32, 3, 16).transpose(1, 0, 2), layout=29, dims=dims)
    assert np.array_equal(view_of(read_file(str(file))).read_all().squeeze(), matrix)


def test_damage_gives_a_clear_error_or_values(tmp_path):
    folder = write_round(tmp_path, {"0_A": ([normal(2, 3)], [normal(4)])})
    files, chance, outcomes = [folder / "statistic.csv", folder / "0_A/before/intensor0.bin"], random.Random(0), set()
    for file in files * 120:
        whole = file.read_bytes()
        at = chance.randrange(len(whole))
        junk = chance.choice([b"", b"-", b"9" * 20, b"29", b",", b"\n", b"\xff", b"\0", b"/", b"_", b"=", b'"'])
        file.write_bytes(whole[:at] + junk + whole[at + chance.choice((0, 1, 3)) :])
        tensors = [tensor for op in read_round(str(folder)).ops for tensor in op.tensors]
        outcomes |= {"values" if t.view and t.view.read_all() is not None else bool(t.damage) for t in tensors}
        file.write_bytes(whole)
    assert outcomes >= {"values", True}


def test_dumps_convert(tmp_path, golden, cli, in_process):
    assert cli("convert", tmp_path / "golden", "--out", tmp_path / "out", *in_process).code == 0
    assert np.array_equal(np.load(tmp_path / "out" / ACTIVATION / "after/outtensor0.npy"), GOLDEN[ACTIVATION][1][0])
