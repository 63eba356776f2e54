import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordrift.errors import UnreadableError
from tensordrift.formats import torch_save, torch_single
from tests.dumps import call, dictionary, normal, plain, tensor, write_pt

A = normal(2, 3)


def entries(path):
    return {entry.key: entry for entry in torch_save.load(str(path)).entries()}


def test_nothing_that_a_file_names_is_imported_or_called(tmp_path):
    made = tmp_path / "made"
    opcodes = dictionary(a=call("os.mkdir", plain(str(made))), b=call("this.anything"), weight=tensor(A))
    found = entries(write_pt(tmp_path / "x.pt", A, opcodes=opcodes))
    assert not made.exists()
    assert "this" not in sys.modules
    assert "os.mkdir" in found["a"].skip
    np.testing.assert_array_equal(found["weight"].view.read_all(), A)


def test_an_unknown_rebuild_refuses_that_tensor_by_name(tmp_path):
    opcodes = dictionary(odd=tensor(A, rebuild="vendor.storage._rebuild_tensor"), fine=tensor(A))
    found = entries(write_pt(tmp_path / "x.pt", A, opcodes=opcodes))
    assert "vendor.storage._rebuild_tensor" in found["odd"].damage
    assert found["fine"].view


def test_a_view_that_leaves_its_storage_is_refused(tmp_path):
    assert entries(write_pt(tmp_path / "x.pt", A, opcodes=tensor(A, offset=1)))[""].damage


def test_a_file_cannot_change_our_stand_ins(tmp_path):
    opcodes = b"ctorch\nFloatStorage\n" + plain({"name": "int32"}) + b"b"
    with pytest.raises(UnreadableError):
        entries(write_pt(tmp_path / "x.pt", A, opcodes=opcodes))
    assert entries(write_pt(tmp_path / "y.pt", A))[""].view.dtype == "float32"


def test_a_list_that_holds_itself_ends(tmp_path):
    loop = []
    loop.append(loop)
    with pytest.raises(UnreadableError, match="refers to itself"):
        entries(write_pt(tmp_path / "x.pt", A, opcodes=plain(loop)))


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_inside_are_tensors(tmp_path, protocol):
    arrays = {"f": np.asfortranarray(A.astype(">f8")), "one": np.float32(1.5), "text": np.array(["a"])}
    found = entries(write_pt(tmp_path / "x.pt", A, opcodes=pickle.dumps(arrays, protocol)[2:-1]))
    np.testing.assert_array_equal(found["f"].view.read_all(), A)
    assert found["one"].view.read_all() == 1.5
    assert found["text"].damage


@given(st.integers(0, 10**6), st.integers(0, 255))
def test_a_changed_byte_gives_values_or_a_message(tmp_path, position, byte):
    content = bytearray(write_pt(tmp_path / "x.pt", A).read_bytes())
    content[position % len(content)] = byte
    (tmp_path / "x.pt").write_bytes(content)
    try:
        outcome = torch_single.open_tensor(str(tmp_path / "x.pt")).read_all()
    except UnreadableError as error:
        outcome = str(error)
    assert isinstance(outcome, np.ndarray) or "x.pt" in outcome


@pytest.mark.parametrize("zipped", [True, False])
def test_reads_what_torch_writes(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    base = torch.arange(24.0).reshape(4, 6)
    kinds = [torch.bfloat16, torch.float16, torch.float64, torch.int8, torch.uint8, torch.int16, torch.bool]
    kinds += [torch.complex64, torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = {str(kind): base.to(kind)[1:, ::2].T for kind in kinds}
    tensors |= {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 2), "wide": torch.ones(1, 2).expand(3, 2)}
    tensors |= {"parameter": torch.nn.Parameter(base)}
    layer = torch.nn.Linear(2, 2)
    saved = tensors | {"state": layer.state_dict(), "module": layer}
    torch.save(saved, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    found = entries(tmp_path / "x.pt")
    for name, expected in (tensors | {"state.bias": layer.bias}).items():
        assert found[name].view.dtype == str(expected.dtype).removeprefix("torch.")
        np.testing.assert_array_equal(found[name].view.read_all().astype(complex), expected.detach().to(torch.cdouble))
    assert "torch.nn.modules.linear.Linear" in found["module"].damage
