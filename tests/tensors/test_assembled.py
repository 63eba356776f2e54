import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordrift.tensors.assembled import assemble
from tensordrift.tensors.casts import cast, reinterpret
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import stored


def view_of(array):
    return stored(MemoryRegion("memory", array.tobytes()), array.dtype.name, array.shape)


@given(st.lists(st.integers(0, 5), max_size=3), st.data())
def test_any_box_of_any_grid_reads_as_numpy(shape, data):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    cuts = [[0, *sorted(data.draw(st.lists(st.integers(0, size), max_size=2))), size] for size in shape]
    cells = data.draw(st.permutations(list(itertools.product(*map(itertools.pairwise, cuts)))))
    pieces = [(tuple(a for a, _ in cell), view_of(array[tuple(slice(*side) for side in cell)])) for cell in cells]
    box = tuple(slice(*sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size))))) for size in shape)
    np.testing.assert_array_equal(assemble("int32", tuple(shape), pieces).read(box), array[box])


@pytest.mark.parametrize(
    ("corners", "cause"),
    [
        ([(0, 0), (0, 2), (2, 0)], r"no piece holds \[2:4, 2:4\]"),
        ([(0, 0), (0, 1), (2, 0), (2, 2)], r"2 pieces hold \[0:2, 1:2\]"),  # the sizes do add up
        ([(0, 0), (0, 2), (2, 0), (2, 3)], "lies outside"),
        ([(0,)], "lies outside"),
    ],
)
def test_pieces_must_cover_each_element_once(corners, cause):
    with pytest.raises(ValueError, match=cause):
        assemble("float64", (4, 4), [(corner, view_of(np.ones((2, 2)))) for corner in corners])


def test_a_cast_rounds_to_even_and_reinterpreting_keeps_the_bits():
    rounded = cast(view_of(np.array([1 + 2**-8, 1 + 3 * 2**-8], np.float32)), "bfloat16")
    assert rounded.read_all().tolist() == [1.0, 1 + 2**-6]
    assert reinterpret(rounded, "uint16").read_all().tolist() == [0x3F80, 0x3F82]
