import numpy as np
import pytest

from tensordrift.tensors.decoded import nibbles
from tensordrift.tensors.quantised import block_along, dequantised, grid_of
from tensordrift.tensors.taken import held
from tensordrift.tensors.transforms import concatenate, crop, permute, scale

RANDOM = np.random.default_rng(0)
CODES = RANDOM.integers(0, 16, (6, 10)).astype(np.uint8)


@pytest.mark.parametrize(
    ("shape", "axis", "group", "spread"),
    [
        ((), 0, 0, lambda values: values),
        ((6,), 0, 0, lambda values: values[:, None]),
        ((10,), -1, 0, lambda values: values),
        ((6, 3), 1, 4, lambda values: values.repeat(4, 1)[:, :10]),
    ],
)
def test_dequantises_packed_codes_and_keeps_the_grid_through_a_mapping(shape, axis, group, spread):
    scales, zeros = np.asarray(RANDOM.random(shape), np.float32), np.asarray(RANDOM.integers(0, 16, shape), np.uint8)
    codes = nibbles(held(CODES[:, ::2] | CODES[:, 1::2] << 4), "uint4", CODES.shape)
    block = block_along(CODES.shape, shape, axis, group)
    view = dequantised(codes, held(scales), held(zeros), block=block, kind="uint4")
    moved = crop(concatenate([permute(view, (1, 0))] * 2, 1), (slice(3, 9), slice(2, 11)))

    def expected(values):
        return np.tile(np.broadcast_to(values, CODES.shape).T, 2)[3:9, 2:11]

    assert np.array_equal(moved.read_all(), expected((CODES.astype(np.float32) - spread(zeros)) * spread(scales)))
    assert np.array_equal(grid_of(moved).scales.read_all(), expected(spread(scales)))
    assert grid_of(moved).codes == "uint4"
    assert grid_of(scale(view, 2)) is None


def test_refuses_scales_that_do_not_fit():
    with pytest.raises(ValueError, match=r"shape \[5\] do not fit a weight of shape \[6, 10\]"):
        dequantised(held(CODES), held(np.ones(5)), block=(1, 10))
