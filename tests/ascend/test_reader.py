import random
import struct
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest

from tensordrift import InputError
from tensordrift.errors import UnreadableError
from tensordrift.formats.ascend.container import read_container
from tensordrift.formats.discovery import discover
from tensordrift.settings import load_settings
from tensordrift.vocabulary import Side
from tests.ascend.graphs import TIME, Dumped, container, laid, overflow_record, tlv_container, write_golden, write_op
from tests.dumps import BF16, normal, rows_of, write_npy

X = normal(2, 20, 14, 2)
CODES = np.arange(256, dtype=np.uint8)


def dump_at(path):
    return discover(str(path), Side.TARGET, load_settings())


def tensors_in(path):
    [part] = dump_at(path).parts
    return {tensor.name: tensor for op in part.read().ops for tensor in op.tensors}


def values_of(tmp_path, tensor):
    write_op(tmp_path, "op", [tensor])
    return tensors_in(tmp_path)["op:output:0"].view.read_all()


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64", "bool", "complex64", BF16])
def test_plain_dtypes(dtype, tmp_path):
    x = (normal(3, 5) * 9).astype(dtype)
    np.testing.assert_array_equal(values_of(tmp_path, x), x, strict=True)


def test_eight_bit_floats_keep_their_nans_and_infinities(tmp_path):
    e4m3, e5m2 = (values_of(tmp_path, Dumped(CODES, code=code)).astype("f4") for code in (35, 34))
    assert np.isnan(e4m3[[0x7F, 0xFF]]).all()
    assert (e4m3[0x7E], e5m2[0x7C], e5m2[0xFC]) == (448, np.inf, -np.inf)
    np.testing.assert_array_equal(e5m2, CODES.view(ml_dtypes.float8_e5m2).astype("f4"))


def test_hifloat8(tmp_path):
    values = values_of(tmp_path, Dumped(CODES, code=33))
    known = {0: 0, 0x01: 2.0**-22, 0x08: 1, 0x09: 1.125, 0x10: 2, 0x18: 0.5, 0x6E: 2.0**15, 0x6F: np.inf, 0xEF: -np.inf}
    assert {code: values[code] for code in known} == known
    assert np.isnan(values[0x80])
    assert len(set(values.tolist())) == 256


def test_bits(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2, (3, 7), np.uint8)
    write_op(tmp_path, "op", [Dumped(np.packbits(bits), code=29, shape=bits.shape)])
    view = tensors_in(tmp_path)["op:output:0"].view
    np.testing.assert_array_equal(view.read((slice(1, 3), slice(2, 6))), bits[1:, 2:6])


def test_the_tlv_container(tmp_path):
    path = tmp_path / f"Relu.op.1.{TIME}"
    path.write_bytes(tlv_container(laid(X)))
    np.testing.assert_array_equal(tensors_in(tmp_path)["op:output:0"].view.read_all(), X.astype("f2"))
    path.write_bytes(tlv_container(laid(X)) + b"\0")
    assert "accounts for" in tensors_in(tmp_path)["op:output:0"].damage


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "only 0 bytes"),
        (b"12345", "only 5 bytes"),
        (container([X])[:20], "cut short"),
        (container([X])[:-40], "cut short"),
        (container([Dumped(X, shape=(2, 20, 14, 3))]), "cannot hold float32"),
        (container([Dumped(X, code=13)]), "type string"),
        (container([]), "lists no tensors"),
        (struct.pack("<Q", 3) + b"\xff\xff\xff", "not a protobuf"),
        (b"text that is no dump", "length of a header"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_dump_is_reported_as_damaged(content, cause, tmp_path, compare):
    path = write_op(tmp_path / "t", "op", [X])
    write_op(tmp_path / "g", "op", [X])
    path.write_bytes(content)
    result = compare(tmp_path / "t", tmp_path / "g")
    row = rows_of(result)["op:output:0"]
    assert (result.verdict, row.status) == ("incomplete", "unreadable")
    assert cause in row.reason
    assert str(path) in row.reason


@pytest.mark.parametrize(
    "whole", [container([laid(X[:1, :3, :2])], [X[0, 0]]), tlv_container(laid(X[:1, :3, :2]))], ids=["pb", "tlv"]
)
def test_any_header_gives_values_or_a_clear_error(whole, tmp_path):
    draw, path, read = random.Random(0), tmp_path / f"Relu.op.1.{TIME}", 0
    for _ in range(300):
        content = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            content[draw.randrange(8 + int.from_bytes(whole[:8], "little"))] = draw.choice(
                [0, 1, 255, draw.randrange(256)]
            )
        path.write_bytes(content)
        try:
            file = read_container(str(path))
            read += len([payload.laid().view.read_all() for payload in (*file.inputs, *file.outputs)])
        except UnreadableError:
            pass
        [part] = discover(str(path), Side.TARGET, None).parts
        assert all(t.damage or t.view.read_all().shape == t.shape for op in part.read().ops for t in op.tensors)
    assert read > 20


def test_the_newest_dump_of_an_op_counts_and_ops_follow_their_timestamps(tmp_path):
    write_op(tmp_path, "z", [X * 0], time=1)
    write_op(tmp_path, "z", [X], time=5)
    write_op(tmp_path, "a", [X], time=9, attribute="a user's tag")
    (tmp_path / "notes.txt").touch()
    tensors = tensors_in(tmp_path)
    assert list(tensors) == ["z:output:0", "a:output:0"]
    np.testing.assert_array_equal(tensors["z:output:0"].view.read_all(), X)


@pytest.mark.parametrize("row", ["{},{}\n", "\ufeff{},{}\r\n\r\n", 'short;real\n"{}"; "{}"\n', "{}\t{}"])
def test_shortened_names(row, tmp_path):
    path = write_op(tmp_path, "op", [X])
    path.rename(tmp_path / "123")
    (tmp_path / "456").write_bytes(container([X]))
    (tmp_path / "mapping.csv").write_text(row.format("123", path.name), "utf-8")
    tensors = tensors_in(tmp_path)
    assert tensors["op:output:0"].view
    assert "mapping.csv" in tensors["456"].skip


def test_a_frameworks_old_files_and_dotted_names(tmp_path):
    write_golden(tmp_path, {("a.b", 1): X})
    (tmp_path / f"c.2.{TIME}.pb").write_bytes(container([X]))
    assert {name: tensor.shape for name, tensor in tensors_in(tmp_path).items()} == {
        "a.b:output:1": X.shape,
        "c:output:2": X.shape,
    }


def test_loose_files_stay_loose_and_two_kinds_are_refused(tmp_path):
    write_golden(write_npy(tmp_path, {"a": X, "b.0.1": X}), {"c": X})
    assert dump_at(tmp_path).format == "files"
    write_op(tmp_path, "op", [X])
    with pytest.raises(InputError, match="one kind"):
        dump_at(tmp_path)


@pytest.mark.parametrize(
    ("folder", "place"),
    [
        ("20240610061320/3/net/1/10", (10, 3, "net")),
        ("20240610061320/3/net/1", (None, 3, "net")),
        ("20240610061320/3/7", (7, 3, None)),
        ("20240610061320/3", (None, 3, None)),
        ("renamed/3/net/1/10", (10, 3, "net")),
        ("step2/rank1", (2, 1, None)),
    ],
)
def test_trees(folder, place, tmp_path):
    write_op(tmp_path / folder, "op", [X])
    for path in (tmp_path, tmp_path / folder):
        assert [(part.step, part.rank, part.model) for part in dump_at(path).parts] == [place]


def write_slices(folder, x, edges, manual, *, halo=0, lost=None):
    """Along H, with timestamps in reverse order."""
    spans = [(max(low - halo, 0), min(high + halo, x.shape[2])) for low, high in pairwise(edges)]
    boxes = [[[{"lower": a, "higher": b} for a, b in ((0, 2), (0, 2), span, (0, 2), (0, 16))]] for span in spans]
    cuts = [[1, 1, len(spans), 1, 1]]
    plan = {
        "threadMode": int(not manual),
        "slice_instance_num": len(spans),
        "inputCutList": cuts,
        "outputCutList": cuts,
    }
    plan |= {"input_tensor_slice": boxes, "output_tensor_slice": boxes}
    for k, (low, high) in enumerate(spans):
        piece = laid(x[:, :, low:high])
        piece.logical, piece.shape = (piece.logical, None) if manual else (x.shape, (1,))
        name, thread = (f"op_lxslice{k}", 0) if manual else ("op", k)
        if k != lost:
            write_op(folder, name, [piece], [piece], time=99 - k, suffix=f".4.1.{thread}.0", attribute=plan)
    return folder


@pytest.mark.parametrize(
    ("edges", "manual", "halo"), [([0, 5, 10, 14], False, 0), ([0, 5, 14], False, 1), ([*range(12), 14], True, 0)]
)
def test_slices_are_joined_inputs_too(edges, manual, halo, tmp_path):
    tensors = tensors_in(write_slices(tmp_path, X, edges, manual, halo=halo))
    assert list(tensors) == ["op:input:0", "op:output:0"]
    for tensor in tensors.values():
        np.testing.assert_array_equal(tensor.view.read_all(), X.astype("f2"))


def test_a_fault_in_the_last_manual_slice_is_found_with_no_rules(tmp_path, compare):
    faulty = X.copy()
    faulty[:, :, -1] = 0
    target, golden = (write_slices(tmp_path / side, x, [0, 7, 14], True) for side, x in (("t", faulty), ("g", X)))
    assert compare(target, golden).verdict == "fail"
    assert compare(write_slices(tmp_path / "twin", X, [0, 3, 14], False), golden).verdict == "pass"


def test_a_missing_slice_is_damage(tmp_path):
    assert (
        "3 slices, and the folder has 2"
        in tensors_in(write_slices(tmp_path, X, [0, 5, 9, 14], False, lost=2))["op:output:0"].damage
    )


def test_an_nhwc_model_is_compared_in_all_its_channels(tmp_path, compare):
    faulty = X.copy()
    faulty[:, 16:] *= -3
    for side, x in (("t", faulty), ("g", X), ("twin", X)):
        tensor = laid(x, order="NHWC")
        tensor.stored[:, 1, :, :, 4:] = len(side)  # padding
        write_op(tmp_path / side, "op", [tensor])
    assert compare(tmp_path / "t", tmp_path / "g").verdict == "fail"
    assert compare(tmp_path / "twin", tmp_path / "g").counts == {"identical": 1}


def test_an_overflow_record_is_tied_to_its_op(tmp_path, compare, sql):
    write_op(tmp_path / "t", "calm", [X], task=6)
    write_op(tmp_path / "t", "wild", [X], task=7)
    write_op(tmp_path / "t", "Node_OpDebug", [overflow_record(7)], kind="Opdebug", task=8)
    assert set(rows_of(compare(tmp_path / "t", tmp_path / "t"))) == {"calm:output:0", "wild:output:0"}
    assert "AIV overflowed in Kernel wild" in str(sql("SELECT notes FROM runs"))
