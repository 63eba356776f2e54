"""`tensordrift.record`, with NumPy alone. tests/capturing/test_alone.py tries JAX and torch."""

import ml_dtypes
import numpy as np
import pytest

import tensordrift
from tests.dumps import normal, rows_of, write_npy

NAMES = ["zeta", "alpha", "mid", "beta"]


def write(folder, dtype=np.float32, wrong=None):
    with tensordrift.record(folder) as run:
        for _ in range(2):
            x = normal(16, 32)
            for name in NAMES:
                x = run.add(name, (np.tanh(x) * (2 if name == wrong else 1.5)).astype(dtype)).astype(np.float32)
            run.step()
    return folder


@pytest.mark.parametrize("wrong", [None, "zeta", "mid"])
def test_arrays_are_judged_in_the_order_in_which_they_were_added(tmp_path, compare, wrong):
    result = compare(write(tmp_path / "目标 t", ml_dtypes.bfloat16, wrong), write(tmp_path / "g"))
    assert (result.first_fault and result.first_fault.op, result.verdict) == (wrong, "fail" if wrong else "pass")
    assert (list(result.tensors.name), set(result.tensors.dtype)) == (2 * NAMES, {"bfloat16"})


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (normal(4, 4).astype(ml_dtypes.float8_e4m3fn), "float8_e4m3fn"),
        (normal(4, 4).astype(ml_dtypes.float8_e5m2), "float8_e5m2"),
        (normal(4, 4).astype(ml_dtypes.float4_e2m1fn), "float32"),
        (normal(4, 6).astype(">f4").T, "float32"),
        (np.zeros((0, 3), np.int8), "int8"),
        (np.array([True, False]), "bool"),
        (0.25, "float64"),
        ([1, 2, 3], "int64"),
    ],
)
def test_a_dtype_is_kept_and_names_pair_with_loose_files(tmp_path, compare, array, dtype):
    with tensordrift.record(tmp_path / "t") as run:
        run.add("x", array)
    golden = np.asarray(array).astype(dtype if "float8" not in dtype else np.float32)
    row = rows_of(compare(tmp_path / "t", write_npy(tmp_path / "g", {"x": golden})))["x"]
    assert (row.dtype, row.status) == (dtype, "identical")


def test_containers_and_repeated_names(tmp_path, compare):
    with tensordrift.record(tmp_path / "t") as run:
        x = run.add("h", normal(4))
        x += 1  # it was stored as it was
        run.add("h", x)
        run.add("out", {"logits": x, "cache": [x, None, (x,)]})
    rows = rows_of(compare(tmp_path / "t", tmp_path / "t"))
    assert list(rows) == ["h", "h#2", "out.logits", "out.cache.0", "out.cache.2.0"]
    assert rows["h#2"].target_mean == pytest.approx(rows["h"].target_mean + 1)
    with pytest.raises(RuntimeError, match="has ended"):
        run.add("late", x)
    with pytest.raises(FileExistsError, match="earlier capture"), tensordrift.record(tmp_path / "t"):
        pass


@pytest.mark.parametrize(
    ("arguments", "words"), [(("x", "text"), "x holds str"), ((normal(2), "x"), "a name and then")]
)
def test_what_is_no_array_is_refused_and_leaves_no_manifest(tmp_path, arguments, words):
    with pytest.raises(TypeError, match=words), tensordrift.record(tmp_path / "t") as run:
        run.add(*arguments)
    assert not list(tmp_path.rglob("*.json"))
