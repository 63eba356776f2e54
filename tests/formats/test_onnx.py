"""TensorProto files that onnx wrote."""

import numpy as np
import pytest

from tests.dumps import rows_of, unpack_sample


@pytest.fixture
def dumps(tmp_path):
    return unpack_sample("onnx", tmp_path / "数据 sets")


@pytest.mark.parametrize("form", ["raw", "typed", "external"])
def test_every_type_has_the_values_that_onnx_gives(dumps, compare, form):
    result = compare(dumps / form, dumps / "values")
    assert (result.verdict, result.counts["identical"]) == ("pass", 21)
    assert rows_of(result)["BFLOAT16"].dtype == "bfloat16"
    np.save(dumps / "values/FLOAT.npy", np.load(dumps / "values/FLOAT.npy")[::-1])
    assert compare(dumps / form, dumps / "values").first_fault.op == "FLOAT"


@pytest.mark.parametrize("form", ["raw", "typed"])
def test_a_cut_file_is_unreadable(dumps, compare, form):
    whole = (path := dumps / form / "FLOAT.pb").read_bytes()
    for size in (0, 1, 4, 6, 9, 40):
        path.write_bytes(whole[:size])
        assert rows_of(compare(dumps / form, dumps / "values"))["FLOAT"].status == "unreadable"


def test_a_model_is_no_tensor_and_strings_are_refused(dumps, compare):
    rows = rows_of(compare(dumps / "others", dumps / "others"))
    assert {name: row.status for name, row in rows.items()} == {"scalar": "identical", "strings": "unreadable"}


def test_external_data_must_lie_beside_its_tensor(dumps, compare):
    path = dumps / "external/FLOAT.pb"
    path.write_bytes(path.read_bytes().replace(b"values.data", b"../raw/x.pb"))
    assert "must be a plain name" in compare(path, dumps / "values/FLOAT.npy").problems[0]
