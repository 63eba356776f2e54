import os
import zipfile

import ml_dtypes
import numpy as np
import pytest

from tests.dumps import BF16, dictionary, normal, plain, rows_of, tensor, write_npy, write_pt, write_safetensors

A, B = normal(4, 6), normal(5, seed=1)


@pytest.fixture
def golden(tmp_path):
    return write_npy(tmp_path / "golden", {"acts/a": A, "acts/b": B})


def write_nested(path, a, b, **options):
    opcodes = dictionary(a=tensor(a, "0"), b=tensor(b, "1"))
    write_pt(path, opcodes=opcodes, storages={"0": a, "1": b}, **options)


WRITERS = {
    "acts.npz": lambda path, a, b: np.savez(path, a=a, b=b),
    "acts.NPZ": lambda path, a, b: (np.savez_compressed(f"{path}.npz", a=a, b=b), os.rename(f"{path}.npz", path)),
    "acts.safetensors": lambda path, a, b: write_safetensors(path, {"b": b, "a": a}),
    "acts.pt": write_nested,
    "acts.pth": lambda path, a, b: write_nested(path, a, b, compression=zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("scale", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_file_of_tensors_compares_with_a_folder(tmp_path, golden, compare, name, scale, verdict):
    (target := tmp_path / "目标 run").mkdir()
    WRITERS[name](target / name, A, B * scale)
    assert compare(target / name, golden / "acts").verdict == verdict
    rows = rows_of(compare(target, golden))
    assert list(rows) == ["acts/a", "acts/b"]
    assert (rows["acts/a"].status, rows["acts/b"].rel_l2) == ("identical", pytest.approx(scale - 1))


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_is_unreadable(tmp_path, golden, compare, name):
    (target := tmp_path / "target").mkdir()
    WRITERS[name](target / name, A, B)
    whole = (target / name).read_bytes()
    for size in (0, 3, 40, len(whole) // 2, len(whole) - 1):
        (target / name).write_bytes(whole[:size])
        result = compare(target, golden)
        assert result.verdict == "incomplete"
        assert name in result.problems[0]
        assert "cut short" in result.problems[0]


@pytest.mark.parametrize("size", [0, 5, 9, 60, 130, 223])
def test_a_cut_npy_is_unreadable(tmp_path, golden, compare, size):
    target = write_npy(tmp_path / "target", {"acts/a": A, "acts/b": B})
    os.truncate(target / "acts/a.npy", size)
    rows = rows_of(compare(target, golden))
    assert (rows["acts/a"].status, rows["acts/b"].status) == ("unreadable", "identical")
    assert "cut short" in rows["acts/a"].reason


@pytest.mark.parametrize("dtype", ["?", "i1", ">u2", ">i4", "<u8", ">f2", ">f4", ">f8", ">c8", "<c16"])
def test_byte_order_and_memory_order_do_not_matter(tmp_path, compare, dtype):
    values = (np.abs(A) * 20).astype(dtype) + (1j if "c" in dtype else False)
    np.save(tmp_path / "t.npy", np.asfortranarray(values.astype(dtype)))
    np.save(tmp_path / "g.npy", values.astype(np.dtype(dtype).newbyteorder("=")))
    assert compare(tmp_path / "t.npy", tmp_path / "g.npy").counts == {"identical": 1}


@pytest.mark.parametrize("dtype", [BF16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_untyped_items_say_what_to_declare(tmp_path, compare, dtype):
    target = write_npy(tmp_path / "target", {"a": A.astype(dtype)})
    golden = write_npy(tmp_path / "golden", {"a": A.astype(dtype).astype(np.float32)})
    [problem] = compare(target, golden).problems
    assert f"{np.dtype(dtype).itemsize}-byte items but no type" in problem
    assert "raw_files" in problem
    declared = {"raw_files": [{"match": "*.npy", "dtype": np.dtype(dtype).name}]}
    assert compare(target, golden, declared).counts == {"identical": 1}


def test_a_pattern_for_raw_files_is_not_matched_by_a_folder_above(tmp_path, compare):
    sides = tmp_path / "logits_run/t", tmp_path / "logits_run/g"
    for side in sides:
        side.mkdir(parents=True)
        A.astype("f4").tofile(side / "hidden.bin")
    declared = [{"match": "logits*.bin", "dtype": "bfloat16"}, {"match": "logits_run/*/h*", "dtype": "float32"}]
    assert rows_of(compare(*sides, {"raw_files": declared}))["hidden"].dtype == "float32"


def test_raw_files_take_dtype_and_shape_from_the_settings(tmp_path, compare):
    for side, array in ("target", A.astype(BF16).view("u2").astype(">u2")), ("golden", A):
        (tmp_path / side).mkdir()
        array.tofile(tmp_path / side / "x.bin")
    sides = tmp_path / "target", tmp_path / "golden"
    assert "raw_files" in compare(*sides).problems[0]
    declared = [
        {"match": "x.bin", "side": "target", "dtype": "bf16", "shape": [-1, 6], "byte_order": "big"},
        {"dtype": "float32", "shape": [4, 6]},
    ]
    row = rows_of(compare(*sides, {"raw_files": declared}))["x"]
    assert (row.status, row.dtype, list(row.shape)) == ("ok", "bfloat16", [4, 6])
    os.truncate(tmp_path / "golden/x.bin", 92)
    assert "92 bytes are not float32 of shape [4, 6]" in compare(*sides, {"raw_files": declared}).problems[0]


def test_steps_and_ranks_come_from_folders_and_names_sort_naturally(tmp_path, compare):
    places = [(step, rank) for step in (2, 10) for rank in (0, 1)]
    write_npy(tmp_path / "t", {f"step{s}/rank{r}/layer{n}": A * (s + r) for s, r in places for n in (10, 9)})
    write_npy(tmp_path / "g", {f"Rank_{r}/step{s}/layer{n}": A * (s + r) for s, r in places for n in (10, 9)})
    rows = compare(tmp_path / "t", tmp_path / "g").tensors
    expected = [(s, r, f"layer{n}", "identical") for s, r in places for n in (9, 10)]
    assert list(zip(rows.step, rows["rank"], rows.name, rows.status, strict=True)) == expected


def test_a_strided_view_and_a_big_endian_storage(tmp_path, compare):
    opcodes = tensor(A, offset=7, shape=(2, 3), strides=(2, 6))
    write_pt(tmp_path / "t.pt", opcodes=opcodes, storages={"0": A.astype(">f4")}, byteorder="big")
    np.save(tmp_path / "g.npy", A[1:, 1:5:2].T)
    assert compare(tmp_path / "t.pt", tmp_path / "g.npy").counts == {"identical": 1}


def test_nested_values_are_named_by_their_path(tmp_path, compare):
    for side, rate in ("t", 0.5), ("g", 0.25):
        nested = dictionary(layers=b"(" + dictionary(w=tensor(A)) + b"l", rate=plain(rate), nothing=plain(None))
        write_pt(tmp_path / f"{side}.pt", A, opcodes=nested)
    rows = rows_of(compare(tmp_path / "t.pt", tmp_path / "g.pt"))
    assert {name: row.status for name, row in rows.items()} == {
        "layers.0.w": "identical",
        "nothing": "skipped",
        "rate": "fault",
    }


def test_what_is_no_file_of_numbers_is_a_row(tmp_path, compare):
    for side in "tg":
        write_npy(tmp_path / side, {"good": A, "objects": np.array([{}]), "text": np.array(["a"])})
        os.mkfifo(tmp_path / side / "pipe.npy")
        (tmp_path / side / "gone.npy").symlink_to("nowhere")
        (tmp_path / side / "loop").symlink_to(".")
        (tmp_path / side / "._good.npy").write_bytes(b"Finder's")
    result = compare(tmp_path / "t", tmp_path / "g")
    assert (result.verdict, result.counts) == ("incomplete", {"identical": 1, "unreadable": 4})


def test_a_name_that_is_not_utf8_is_stored(tmp_path, compare):
    for side in "tg":
        write_npy(tmp_path / side, {os.fsdecode(b"caf\xe9"): A})
    assert list(rows_of(compare(tmp_path / "t", tmp_path / "g"))) == ["caf\\udce9"]
