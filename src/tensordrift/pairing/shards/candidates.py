"""The layouts that one side's tensor could have, given its shapes and what is known so far."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import permutations, product

from tensordrift.pairing.shards.reshapes import carry
from tensordrift.pairing.shards.sharded_tensors import ShardedTensor
from tensordrift.tensors.boxes import Shape, squeezed
from tensordrift.tensors.placements import Layout, Partial, Placement, Replicate, Shard

_RECENT = 8  # tensors, among which the source of a reshape is looked for
_MOST_GROUPS = 64
_QUERIES_PER_KEY = (2, 3, 4, 5, 6, 7, 8, 12, 16)  # in a fused Q, K and V


class Candidates:
    """It remembers the layouts that were settled, and offers them again where they could have been carried."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Layout, Shape]] = deque(maxlen=_RECENT)
        self._strides: dict[tuple[str, int], dict[Shard, None]] = defaultdict(dict)  # by axis and whole length

    def settle(self, layout: Layout, shape: Shape) -> None:
        shards = [(axis, placement) for axis, placement in layout if isinstance(placement, Shard)]
        if shards:
            self._recent.append((tuple(shards), shape))
        for axis, shard in shards:
            if not shard.is_plain:
                self._strides[axis, shape[shard.dim]][moved(shard, 0)] = None

    def latest(self, whole: Shape) -> Layout | None:
        """Return the shards of the most recent tensor of this shape."""
        return next((shards for shards, shape in reversed(self._recent) if shape == whole), None)

    def plain(
        self, sharded: ShardedTensor, fixed: Layout, terms: dict[str, Partial], whole: Shape | None
    ) -> list[Layout]:
        """Return each way to copy or plainly cut along the axes that are not `fixed`, or to add along `terms`."""
        shapes = {piece.shape for piece in sharded.pieces.values() if piece.shape is not None}
        dims = list(range(min(map(len, shapes), default=0)))
        if whole is not None and len(whole) == len(dims):
            dims = [dim for dim in dims if any(shape[dim] != whole[dim] for shape in shapes)]
        free = [axis for axis in sharded.grid.sizes if axis not in dict(fixed)]
        choices: list[list[Placement]] = [
            [Replicate(), *map(Shard, dims), *([terms[axis]] if axis in terms else [])] for axis in free
        ]
        layouts = (sharded.effective((*fixed, *zip(free, chosen, strict=True))) for chosen in product(*choices))
        return [ordered for layout in layouts for ordered in _orders(layout, fixed) if fits(sharded, ordered, whole)]

    def carried(self, sharded: ShardedTensor, layout: Layout, fixed: Layout, whole: Shape) -> Iterator[Layout]:
        """Yield strided forms of a plain layout: through a reshape of a recent tensor, or as a like dim was cut."""
        cutting = {axis for axis, placement in layout if isinstance(placement, Shard)}
        others = tuple(entry for entry in layout if entry[0] not in cutting)
        for earlier, shape in reversed(self._recent):
            if shape != whole and math.prod(shape) == math.prod(whole) and dict(earlier).keys() == cutting:
                found = carry(earlier, shape, whole, sharded.grid.sizes)
                if found is not None and set(sharded.effective(fixed)) <= {*found, *others}:
                    yield (*found, *others)
        forms = [
            [(axis, how)] + [(axis, moved(known, how.dim)) for known in self._strides.get((axis, whole[how.dim]), ())]
            if isinstance(how, Shard) and axis not in dict(fixed)
            else [(axis, how)]
            for axis, how in layout
        ]
        yield from product(*forms)


def fits(sharded: ShardedTensor, layout: Layout, whole: Shape | None) -> bool:
    shape = sharded.shape(layout, whole)
    return shape is not None and (whole is None or squeezed(shape) == squeezed(whole))


def strides(dim: int, length: int) -> list[Shard]:
    """Return the usual ways, other than the plain one, of cutting a dim of this whole length."""
    groups = [Shard(dim, count) for count in range(2, _MOST_GROUPS + 1) if length % count == 0]
    fused = [Shard(dim, sections=(share, 1, 1)) for share in _QUERIES_PER_KEY if length % (share + 2) == 0]
    return [*groups[:2], Shard(dim, zigzag=True), *fused, *groups[2:]]


def restrided(layout: Layout, axes: Sequence[str], stride: Shard) -> Layout:
    return tuple((axis, stride if axis in axes else placement) for axis, placement in layout)


def cutters(layout: Layout, fixed: Layout, dim: int) -> list[str]:
    """Return the axes that cut a dim and are not `fixed`."""
    return [axis for axis, how in layout if isinstance(how, Shard) and how.dim == dim and axis not in dict(fixed)]


def moved(shard: Shard, dim: int) -> Shard:
    return Shard(dim, shard.groups, shard.sections, shard.zigzag)


def _orders(layout: Layout, fixed: Layout) -> list[Layout]:
    """Return the layout in each order of the axes that cut the same dim. The fixed axes keep theirs."""
    dims = [placement.dim for _, placement in layout if isinstance(placement, Shard)]
    if len(set(dims)) == len(dims):
        return [layout]
    declared = [entry for entry in layout if entry in fixed]
    return [order for order in permutations(layout) if [entry for entry in order if entry in fixed] == declared]
