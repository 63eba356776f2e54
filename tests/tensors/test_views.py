import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordrift.errors import UnreadableError
from tensordrift.tensors import transforms, views
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.regions import FileRegion, MemoryRegion, whole_file
from tests.dumps import BF16, view_of

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def draw_box(draw, shape):
    return tuple(slice(*sorted(draw(st.tuples(st.integers(0, size), st.integers(0, size))))) for size in shape)


def draw_factors(draw, number):
    factors = []
    while number > 1 or draw(st.integers(0, 3)) == 3:
        factors.append(draw(st.sampled_from([k for k in range(number, 0, -1) if number % k == 0])))
        number //= factors[-1]
    return tuple(factors[:6]) if math.prod(factors[6:]) == 1 else (math.prod(factors),)


def draw_step(draw, view, array):
    match draw(st.sampled_from(["permute", "crop", "reshape", "concatenate", "add"])):
        case "permute":
            axes = draw(st.permutations(range(array.ndim)))
            return transforms.permute(view, axes), array.transpose(axes)
        case "crop" if array.ndim:
            box = draw_box(draw, array.shape)
            return transforms.crop(view, box), array[box]
        case "reshape" if array.size:
            shape = draw_factors(draw, array.size)
            return transforms.reshape(view, shape), array.reshape(shape)
        case "concatenate" if array.ndim:
            axis = draw(st.integers(-array.ndim, array.ndim - 1))
            return transforms.concatenate([view, view], axis), np.concatenate([array, array], axis)
    return transforms.add([view, view]), np.asarray(array + array)


@settings(max_examples=400)
@given(st.data(), shapes, st.sampled_from([np.float32, BF16, np.int64]))
def test_any_box_of_any_chain_of_views_reads_as_numpy_does(data, shape, dtype):
    array = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    view, array = view_of(array), array.astype(np.float64)
    for _ in range(data.draw(st.integers(1, 4))):
        view, array = draw_step(data.draw, view, array)
    box = draw_box(data.draw, array.shape)
    assert view.shape == array.shape
    np.testing.assert_array_equal(view.read(box).astype(np.float64), array[box], strict=True)
    np.testing.assert_array_equal(view.read_all().astype(np.float64), array)


@given(shapes, st.integers(1, 30))
def test_chunks_cover_a_tensor_once_in_row_major_order(shape, limit):
    positions, at = np.arange(math.prod(shape)).reshape(shape), 0
    for box, start in Chunks.of(shape, limit):
        chunk = positions[box].ravel().tolist()
        assert 0 < len(chunk) <= limit
        assert chunk == list(range(at, at + len(chunk)))
        assert start == at
        at += len(chunk)
    assert at == positions.size


def test_a_sparse_box_is_gathered_in_slabs(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "_SLAB_BYTES", 1000)
    array = np.arange(200 * 300, dtype=">f4").reshape(200, 300)
    array.tofile(tmp_path / "a")
    view = views.stored(whole_file(str(tmp_path / "a")), "float32", array.shape, big_endian=True)
    np.testing.assert_array_equal(view.read((slice(3, 190), slice(7, 9))), array[3:190, 7:9])


@pytest.mark.parametrize(
    "layout", [{"offset": 4}, {"strides": (4, 1)}, {"strides": (-3, 1)}, {"offset": -4}, {"strides": (1,)}]
)
def test_a_view_cannot_reach_outside_its_region(layout):
    with pytest.raises(UnreadableError):
        views.stored(MemoryRegion("file", bytes(24)), "float32", (2, 3), **layout)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_file_that_shrank_is_reported_as_cut(tmp_path, sparse):
    (tmp_path / "a").write_bytes(bytes(10))
    with pytest.raises(UnreadableError, match="cut short: it has 10 bytes of 20"):
        FileRegion(str(tmp_path / "a"), 0, 20).read(0, 20, sparse=sparse)
