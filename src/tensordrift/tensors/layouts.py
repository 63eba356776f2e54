"""Hardware layouts as views: unpacking a tensor into its logical shape, and packing it again.

The functions raise ValueError when the shapes do not allow the step. Padding is dropped unread, and written as zeros.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Shape, extent, whole
from tensordrift.tensors.transforms import concatenate, crop, permute, reshape
from tensordrift.tensors.views import Array, View

ND = "ND"
ORDERS = ("NCHW", "NHWC", "HWCN", "NCDHW", "NDHWC", "DHWCN")  # each names its axes
BLOCKED = ("NC1HWC0", "NDC1HWC0", "FRACTAL_NZ", "FRACTAL_Z")
KNOWN = (ND, *ORDERS, *BLOCKED)
_ROWS = 16  # of a fractal


class Laid(NamedTuple):
    """A tensor as a device stores it."""

    view: View
    layout: str
    logical: Shape | None = None  # in the framework's order of axes, which dumps do not name
    groups: int = 1  # of a convolution's filter


class Unpacked(NamedTuple):
    view: View
    order: str  # one of ORDERS, or ND


def plain(layout: str, shape: Shape) -> str:
    """Graphs often say NCHW of a tensor that has not four axes, and mean ND."""
    return ND if layout in ORDERS and len(layout) != len(shape) else layout


def unpack(laid: Laid, likely: str | None = None) -> Unpacked:
    """The tensor in its logical shape. Its order of axes is the one that fits; where several do, the `likely` one."""
    view, layout, logical = laid.view, plain(laid.layout, laid.view.shape), laid.logical
    if layout == ND:
        return Unpacked(view, ND)
    if layout in ORDERS:
        turned = [Unpacked(reorder(view, layout, order), order) for order in _orders(len(layout), likely, layout)]
        return next((found for found in turned if logical in (None, found.view.shape)), Unpacked(view, layout))
    if layout not in BLOCKED:
        raise ValueError(f"there is no conversion from {layout}")
    if logical is None:
        return _with_padding(view, layout)
    if 0 in logical and 0 in view.shape:
        return Unpacked(_Zeros(view.dtype, logical), ND)
    if found := next(_readings(laid, logical, likely), None):
        return found
    raise ValueError(f"{layout} of shape {list(view.shape)} cannot hold a tensor of shape {list(logical)}")


def convert(laid: Laid, layout: str, block: int | None = None) -> View:
    """The tensor in another layout. `block` is its C0: by default 32 for 1-byte types, and else 16."""
    if layout == laid.layout:
        return laid.view
    view, order = unpack(laid, layout)
    block = block or (32 if dtypes.itemsize(view.dtype) == 1 else 16)
    if layout == ND or (layout in ORDERS and laid.layout == "FRACTAL_NZ"):
        return view
    if layout == "FRACTAL_NZ" and len(view.shape) >= 2:
        return _pack_matrices(view, block)
    wanted = {"NC1HWC0": "NCHW", "FRACTAL_Z": "NCHW", "NDC1HWC0": "NCDHW"}.get(layout, layout)
    if wanted not in ORDERS or sorted(order) != sorted(wanted):
        raise ValueError(f"there is no conversion from {plain(laid.layout, laid.view.shape)} to {layout}")
    view = reorder(view, order, wanted)
    if layout == "FRACTAL_Z":
        return _pack_filter(view, laid.groups, block)
    return _pack_channels(view, block) if layout in BLOCKED else view


def reorder(view: View, order: str, wanted: str) -> View:
    return view if order == wanted else permute(view, [order.index(axis) for axis in wanted])


def _orders(rank: int, *first: str | None) -> list[str]:
    return [order for order in dict.fromkeys([*first, *ORDERS]) if order in ORDERS and len(order) == rank]


def _with_padding(view: View, layout: str) -> Unpacked:
    if layout.startswith("FRACTAL") or len(view.shape) != len(layout) - 2:
        raise ValueError(f"{layout} cannot be unpacked without its logical shape")
    channels = _channels(view)
    return Unpacked(channels, _orders(len(channels.shape))[0])


def _readings(laid: Laid, logical: Shape, likely: str | None) -> Iterator[Unpacked]:
    """The ways in which the stored tensor holds one of this shape. Axes of size 1 may have been left out of it."""
    if laid.layout == "FRACTAL_NZ":
        if matrices := _matrices(laid.view, logical):
            yield Unpacked(matrices, ND)
        return
    base = "NCDHW" if laid.layout == "NDC1HWC0" else "NCHW"
    for order in _orders(len(base), likely):
        for places in combinations(order, len(logical)):
            sizes = dict(zip(places, logical, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in base)
            if view := (_filter if laid.layout == "FRACTAL_Z" else _activation)(laid, shape):
                named = order if len(logical) == len(base) else ND
                yield Unpacked(reshape(reorder(view, base, order), logical), named)


def _activation(laid: Laid, shape: Shape) -> View | None:
    n, c, *depth, h, w = shape
    c0 = laid.view.shape[-1] if laid.view.shape else 0
    if not c0 or laid.view.shape != (n, *depth, _up(c, c0), h, w, c0):
        return None
    return crop(_channels(laid.view), whole(shape))


def _channels(view: View) -> View:
    """[N, (D,) C1, H, W, C0] as [N, C1·C0, (D,) H, W]."""
    n, *depth, c1, h, w, c0 = view.shape
    return reshape(permute(view, (0, -4, -1, *[1] * len(depth), -3, -2)), (n, c1 * c0, *depth, h, w))


def _pack_channels(view: View, c0: int) -> View:
    n, c, *space = view.shape
    blocks = reshape(_pad(view, 1, 0, -c % c0), (n, _up(c, c0), c0, *space))
    return permute(blocks, (0, *[3] * (len(space) - 2), 1, -2, -1, 2))


def _matrices(view: View, logical: Shape) -> View | None:
    """[..., K1, M1, M0, K0] as [..., M, K]."""
    *batch, m, k = (1, 1, *logical)
    if len(view.shape) < 4 or 0 in view.shape:
        return None
    *outer, k1, m1, m0, k0 = view.shape
    if (math.prod(outer), k1, m1) != (math.prod(batch), _up(k, k0), _up(m, m0)):
        return None
    padded = reshape(permute(view, (*range(len(outer)), -3, -2, -4, -1)), (*outer, m1 * m0, k1 * k0))
    return reshape(crop(padded, whole((*outer, m, k))), logical)


def _pack_matrices(view: View, k0: int) -> View:
    *batch, m, k = view.shape
    padded = _pad(_pad(view, len(batch), 0, -m % _ROWS), len(batch) + 1, 0, -k % k0)
    return permute(
        reshape(padded, (*batch, _up(m, _ROWS), _ROWS, _up(k, k0), k0)), (*range(len(batch)), -2, -4, -3, -1)
    )


def _filter(laid: Laid, shape: Shape) -> View | None:
    """[B·C1·H·W, N1, N0, C0] as NCHW. Each of B matrices holds the filters of some groups along its diagonal."""
    if len(laid.view.shape) != 4 or 0 in laid.view.shape or 0 in shape or shape[0] % laid.groups:
        return None
    (_, c, h, w), (_, n1, n0, c0), n = shape, laid.view.shape, shape[0] // laid.groups
    sharing = _sharing(laid.groups, n, c, n0, c0)
    count, c1 = _up(laid.groups, sharing), _up(sharing * c, c0)
    if laid.view.shape[:2] != (count * c1 * h * w, _up(sharing * n, n0)):
        return None
    split = permute(reshape(laid.view, (count, c1, h, w, n1 * n0, c0)), (0, 4, 1, 5, 2, 3))
    matrices = reshape(split, (count, n1 * n0, c1 * c0, h, w))
    groups = []
    for matrix, at in (divmod(group, sharing) for group in range(laid.groups)):
        box = slice(matrix, matrix + 1), slice(at * n, at * n + n), slice(at * c, at * c + c), *whole((h, w))
        groups.append(reshape(crop(matrices, box), (n, c, h, w)))
    return _joined(groups, 0)


def _pack_filter(view: View, groups: int, c0: int) -> View:
    if view.shape[0] % groups or 0 in view.shape:
        raise ValueError(f"a filter of shape {list(view.shape)} cannot have {groups} groups")
    (_, c, h, w), n = view.shape, view.shape[0] // groups
    sharing = _sharing(groups, n, c, _ROWS, c0)
    c1, n1 = _up(sharing * c, c0), _up(sharing * n, _ROWS)
    matrices = []
    for first in range(0, groups, sharing):
        rows = []
        for at in range(min(sharing, groups - first)):
            group = crop(view, (slice((first + at) * n, (first + at + 1) * n), *whole((c, h, w))))
            rows.append(_pad(group, 1, at * c, c1 * c0 - (at + 1) * c))
        matrices.append(_pad(_joined(rows, 0), 0, 0, n1 * _ROWS - len(rows) * n))
    split = reshape(_joined(matrices, 0), (len(matrices), n1 * _ROWS, c1, c0, h, w))
    return reshape(permute(split, (0, 2, 4, 5, 1, 3)), (len(matrices) * c1 * h * w, n1, _ROWS, c0))


def _sharing(groups: int, n: int, c: int, n0: int, c0: int) -> int:
    """How many groups share a matrix: the fewest that fill whole fractals."""
    return min(groups, math.lcm(math.lcm(c, c0) // c, math.lcm(n, n0) // n))


def _up(size: int, block: int) -> int:
    return -(-size // block)


@dataclass(frozen=True)
class _Zeros(View):
    def read(self, box: Box) -> Array:
        return np.zeros(extent(box), dtypes.to_numpy(self.dtype))

    def paths(self) -> Iterator[str]:
        return iter(())


def _pad(view: View, axis: int, before: int, after: int) -> View:
    def zeros(size: int) -> list[View]:
        return [_Zeros(view.dtype, (*view.shape[:axis], size, *view.shape[axis + 1 :]))] if size else []

    return _joined([*zeros(before), view, *zeros(after)], axis)


def _joined(parts: Sequence[View], axis: int) -> View:
    return parts[0] if len(parts) == 1 else concatenate(parts, axis)
