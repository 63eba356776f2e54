import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensordrift.tensors import layouts
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.layouts import Laid
from tests.ascend.graphs import pack
from tests.dumps import view_of


def counting(*shape, dtype=np.int16):
    return (np.arange(np.prod(shape)) % 30011 + 1).astype(dtype).reshape(shape)


def in_chunks(view, limit=97):
    return np.concatenate([view.read(box).ravel() for box, _ in Chunks.of(view.shape, limit)]).reshape(view.shape)


@st.composite
def blocked(draw):
    layout, wide, small = draw(st.sampled_from(layouts.BLOCKED)), st.integers(1, 40), st.integers(1, 3)
    groups = draw(st.integers(1, 7)) if layout == "FRACTAL_Z" else 1
    shape = {
        "NC1HWC0": st.tuples(small, wide, small, small),
        "NDC1HWC0": st.tuples(small, wide, small, small, small),
        "FRACTAL_NZ": st.builds(lambda batch, m, k: (*batch, m, k), st.lists(small, max_size=2), wide, wide),
        "FRACTAL_Z": st.tuples(st.integers(1, 18).map(lambda n: n * groups), st.integers(1, 18), small, small),
    }[layout]
    return counting(*draw(shape), dtype=draw(st.sampled_from([np.int8, np.int16]))), layout, groups


@given(blocked())
def test_a_layout_unpacks_and_packs_as_its_formula_says(case):
    x, layout, groups = case
    unpacked = layouts.unpack(Laid(view_of(pack(x, layout, groups)), layout, x.shape, groups)).view
    np.testing.assert_array_equal(in_chunks(unpacked, x.size // 5 + 1), x, strict=True)
    packed = layouts.convert(Laid(view_of(x), {4: "NCHW", 5: "NCDHW"}.get(x.ndim, "ND"), None, groups), layout)
    np.testing.assert_array_equal(in_chunks(packed, 2000), pack(x, layout, groups, fill=0), strict=True)


@pytest.mark.parametrize("stored", ["NC1HWC0", "FRACTAL_Z", "NCHW", "NHWC", "HWCN"])
@pytest.mark.parametrize("logical", ["NCHW", "NHWC", "HWCN"])
@pytest.mark.parametrize("wanted", ["NCHW", "NHWC", "HWCN", "NC1HWC0", "FRACTAL_Z"])
def test_any_layout_with_four_axes_converts_to_any_other_whatever_the_logical_order(stored, logical, wanted):
    x = counting(2, 20, 3, 5)
    converted = layouts.convert(Laid(view_of(pack(x, stored, fill=0)), stored, pack(x, logical).shape), wanted)
    np.testing.assert_array_equal(in_chunks(converted, 500), pack(x, wanted, fill=0), strict=True)


@pytest.mark.parametrize(
    ("full", "logical"), [((1, 20, 1, 1), (20,)), ((2, 20, 1, 1), (2, 20)), ((2, 5, 1, 7), (2, 5, 7))]
)
def test_a_logical_shape_may_leave_out_axes_of_one(full, logical):
    x = counting(*full)
    view, order = layouts.unpack(Laid(view_of(pack(x, "NC1HWC0")), "NC1HWC0", logical))
    assert order == "ND"
    np.testing.assert_array_equal(view.read_all(), x.reshape(logical))


@pytest.mark.parametrize(
    ("layout", "logical"),
    [
        ("NC1HWC0", (1, 20, 3, 5)),
        ("NC1HWC0", (2, 16, 3, 5)),
        ("FRACTAL_NZ", (1, 20, 3, 5)),
        ("FRACTAL_Z", (2, 20, 3, 4)),
    ],
)
def test_only_padding_is_cropped(layout, logical):
    with pytest.raises(ValueError, match="cannot hold"):
        layouts.unpack(Laid(view_of(pack(counting(2, 20, 3, 5), layout)), layout, logical))


def test_a_matrix_has_no_channels_and_a_fractal_needs_its_shape():
    with pytest.raises(ValueError, match="from ND to NHWC"):
        layouts.convert(Laid(view_of(counting(4, 6)), "NCHW"), "NHWC")
    with pytest.raises(ValueError, match="without its logical shape"):
        layouts.unpack(Laid(view_of(pack(counting(4, 6), "FRACTAL_NZ")), "FRACTAL_NZ"))
