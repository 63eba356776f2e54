import numpy as np
import pytest

from tests.ascend.graphs import TIME, Dumped, Model, laid, overflow_record, pack, write_golden, write_op
from tests.ascend.networks import IMAGE, compiled, framework
from tests.dumps import BF16
from tests.workbooks import read_csv


@pytest.fixture
def out(tmp_path):
    return tmp_path / "结果 1"


@pytest.fixture
def tool(cli, in_process, out):
    return lambda *flags: cli("msaccucmp", *flags, "-out", out, *in_process)


@pytest.fixture
def compared(tmp_path, tool):
    def run(*flags, gain=1):
        model = compiled(tmp_path / "t", gain=gain)
        return tool("compare", "-m", model.folder, "-g", framework(tmp_path / "g"), "-f", model.rules(), *flags)

    return run


@pytest.fixture
def one_op(tmp_path, tool):
    def run(target, golden, *flags, kind="Mul"):
        model = Model(tmp_path / "t").add("op", kind, dump=target)
        return tool(
            "compare",
            "-m",
            model.folder,
            "-g",
            write_golden(tmp_path / "g", {"op": golden}),
            "-f",
            model.rules(),
            *flags,
        )

    return run


def table(out, pattern="result_*.csv"):
    [path] = out.glob(pattern)
    return read_csv(path)


def test_the_result_table(compared, out):
    assert compared("-alg", "RelativeEuclideanDistance,0", "-r", "2,-1,3", gain=2).code == 1
    rows = table(out)
    assert list(rows[0])[-3:] == ["RelativeEuclideanDistance", "CosineSimilarity", "CompareFailReason"]
    assert [row["OpSequence"] for row in rows] == ["2", "2", "5", "5", "5", "8"]
    assert (rows[4]["GroundTruth"], rows[4]["Shape"]) == ("net/conv.1,relu1", "[2,20,6,5]")
    assert float(rows[4]["RelativeEuclideanDistance"]) == pytest.approx(1, abs=1e-3)


def test_the_mapping(compared, out):
    assert compared("-map", gain=2).code == 0
    paths = {row["TensorIndex"]: row["GroundTruthPath"] for row in table(out, "mapping_*.csv")}
    assert paths["conv2:input:0"].endswith(f"relu1.0.{TIME}.npy")
    assert paths["conv2:input:1"] == "NaN"


@pytest.mark.parametrize(
    ("target", "kind", "detected", "index"),
    [
        (IMAGE, "Mul", "Global Consistency", "NA"),
        (IMAGE * np.nan, "Mul", "Global Consistency", "0"),
        (IMAGE * 2, "Mul", "Global Consistency", "0"),
        (-IMAGE, "Data", "Input Inconsistent", "0"),
        (np.where(IMAGE > 2, np.inf, np.nan), "Mul", "FP16 Overflow", "0"),
    ],
    ids=["healthy", "all NaN", "scaled", "input", "overflow"],
)
def test_the_advisor(target, kind, detected, index, one_op, out):
    one_op(laid(target), IMAGE, "-advisor", kind=kind)
    lines = (out / "advisor_summary.txt").read_text().splitlines()
    assert lines[:2] == [f"Detection Type: {detected}", f"Operator Index: {index}"]


@pytest.mark.parametrize(("dtype", "value"), [("i1", 100), ("f2", 40000)])
def test_a_single_op_subtracts_in_a_wide_dtype(dtype, value, one_op, out):
    one_op(np.array([1, value, 3], dtype), np.array([1, -value, 0], dtype), "-op", "op", "-n", "1")
    assert f"MaxAbsoluteError:{2 * value}.000000" in (out / "op_output_0_summary.txt").read_text()
    assert [row["N C H W"] for row in table(out, "*absolute*")] == ["1 0 0 0"]
    assert [row["RelativeError"] for row in table(out, "op_output_0_0.csv")] == ["0.000000\t", "2.000000\t", "-"]


def test_a_single_op_is_listed_in_several_files(one_op, out):
    x = np.arange(25_000, dtype="f4")
    one_op(x, x, "-op", "op", "-ml", "10000")
    assert [len(table(out, f"op_output_0_{first}.csv")) for first in (0, 10_000, 20_000)] == [10_000, 10_000, 5_000]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-alg", "12"], "-alg has '12'"),
        (["-r", "5,2,1"], "start <= end"),
        (["-r", "1,2,1", "-s", "1"], "not allowed with"),
        (["-s", "a"], "list of ids"),
        (["-i", "0"], "-op"),
        (["-op", "conv2", "-i", "1"], "the compiler made it"),
        (["-op", "conv2", "-o", "3"], "no such tensor"),
        (["-a", "k=v"], "not of the form"),
    ],
)
def test_bad_flags(flags, message, compared):
    found = compared(*flags)
    assert found.code == 2
    assert message in found.err


def test_help(cli):
    found = cli("msaccucmp", "compare", "--help")
    assert found.code == 0
    assert "-overflow_detection" in found.out


def test_custom_scripts_run_only_when_named(tmp_path, compared, out):
    (tmp_path / "c/algorithm").mkdir(parents=True)
    (tmp_path / "c/algorithm/alg_Size.py").write_text(
        "def compare(t, g, args):\n  return f\"{t.size}{args['unit']}\", 'hi'"
    )
    (tmp_path / "c/algorithm/alg_Broken.py").write_text("raise RuntimeError")
    assert compared("-c", tmp_path / "c", "-alg", "Size", "-a", "Size:unit=el", "-max", "50").code == 0
    assert (table(out)[0]["Size"], table(out)[0]["CompareFailReason"]) == ("50el", "hi")


def test_convert_permutes_and_then_crops(tmp_path, tool, out):
    path = write_op(tmp_path / "d", "op", [laid(IMAGE)])
    assert tool("convert", "-d", path, "-f", "NHWC").code == 0
    assert [file.name for file in out.iterdir()] == [f"{path.name}.output.0.2x6x5x20.npy"]
    np.testing.assert_array_equal(np.load(*out.iterdir()), pack(IMAGE.astype("f2"), "NHWC"), strict=True)


def test_convert_takes_a_shape_for_one_tensor(tmp_path, tool, out):
    path = write_op(tmp_path / "d", "op", [IMAGE], [Dumped(laid(IMAGE).stored, "NC1HWC0")])
    assert tool("convert", "-d", path, "-f", "NCHW", "-s", "2,20,6,5", "-i", "0").code == 0
    np.testing.assert_array_equal(np.load(*out.iterdir()), IMAGE.astype("f2"), strict=True)


def test_a_bin_files_name_and_bytes_agree(tmp_path, tool, out):
    path = write_op(tmp_path / "d", "op", [IMAGE.astype(BF16)])
    tool("convert", "-d", path.parent, "-t", "bin")
    assert (out / f"{path.name}.output.0.1200.bfloat16.ND.bin").read_bytes() == IMAGE.astype(BF16).tobytes()


def test_convert_lists_failures_and_shortens_long_names(tmp_path, tool, out):
    tiny, small = (
        write_op(tmp_path / "d", name, [IMAGE, Dumped(IMAGE, shape=(9999,))]) for name in ("tiny", "x" * 220)
    )
    tiny.write_bytes(b"abc")
    assert tool("convert", "-d", f"{tiny},{small}").code == 3
    assert (out / "convert_failed_file_list.txt").read_text().split() == [str(tiny), f"{small},output:1"]
    short, long = (out / "mapping.csv").read_text().strip().split(",")
    assert long == f"{small.name}.output.0.npy"
    np.testing.assert_array_equal(np.load(out / short), IMAGE)


def test_overflow_reports_the_earliest_records(tmp_path, tool, out):
    for task, name in ((3, "first"), (4, "second")):
        write_op(tmp_path / "d", name, [np.array([1, np.inf], "f2")], task=task)
    assert tool("overflow", "-d", tmp_path / "d").code == 0
    for task in (4, 3):
        write_op(tmp_path / "d", "Node_OpDebug", [overflow_record(task)], kind="Opdebug", task=task)
    found = tool("overflow", "-d", tmp_path / "d")
    assert found.code == 1
    assert "first:output:0: float16 [2], 0 NaN, 1 Inf" in found.out
    assert "second" not in found.out
    assert "second" in tool("overflow", "-d", tmp_path / "d", "-n", "2").out
    assert len(list(out.glob("*.json"))) == len(list(out.glob("*.npy"))) == 2
