"""Both sides' ranks, gathered and paired once before their shapes are whole, so that each tensor knows its partner."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from tensordrift.formats.records import Op, Tensor
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.shards.candidates import moved
from tensordrift.pairing.shards.declarations import STAGES, Declared
from tensordrift.pairing.shards.gathering import Gathered
from tensordrift.pairing.shards.placing import Case, Placer
from tensordrift.pairing.shards.probing import EXPLAINED
from tensordrift.pairing.shards.sharded_tensors import Grid, ShardedTensor
from tensordrift.tensors.placements import Layout, Mesh, Shard
from tensordrift.vocabulary import Role

_SAMPLE = 32  # tensors, all of different shapes or roles, that decide between meshes
_CLEARLY = 0.25  # by how much less a mesh with more axes must leave unexplained
_Grids = Callable[[tuple[int, ...]], Grid]


@dataclass(frozen=True)
class Matched:
    declared: Declared
    target: Gathered
    golden: Gathered
    partners: dict[str, Tensor]  # by the name of the target's tensor

    @classmethod
    def of(cls, declared: Declared, mapping: NameMapping, target: Gathered, golden: Gathered) -> "Matched":
        paired = replace(mapping, padding=[], ignore=[])(target.trace, golden.trace)
        views = {tensor.name: tensor.view for op in target.trace.ops for tensor in op.tensors}
        # What a mapping makes of a shard says nothing of that shard's place.
        pairs = (pair for op in paired.ops for pair in op.tensors)
        partners = {t.name: g for t, g in pairs if t and g and t.view is views[t.name]}
        if paired.is_across:  # by its values, a shard pairs with a part of the golden's tensor
            wholes = {each.name: math.prod(each.shape or ()) for op in golden.trace.ops for each in op.tensors}
            partners = {name: g for name, g in partners.items() if math.prod(g.shape or ()) == wholes[g.name]}
        return cls(declared, target, golden, partners)

    def cases(self, mesh: Mesh, golden_mesh: Mesh) -> Iterator[tuple[Op, list[Case]]]:
        grids = cache(partial(_grid, mesh)), cache(partial(_grid, golden_mesh))
        for op in self.target.trace.ops:
            tensors = [] if op.communication else [tensor for tensor in op.tensors if _is_array(tensor)]
            yield op, [self._case(tensor, *grids) for tensor in tensors]

    def golden_alone(self, mesh: Mesh) -> Callable[[Tensor], Tensor]:
        """Return a function that makes an unpaired golden tensor whole, as far as its layout is declared."""
        grids = cache(partial(_grid, mesh))

        def whole(tensor: Tensor) -> Tensor:
            sharded, fixed = self._sharded(self.golden, tensor, self.declared.matching(tensor.name), grids)
            return sharded.whole(sharded.effective(fixed))

        return lambda tensor: whole(tensor) if _is_array(tensor) else tensor

    def shards_per_tensor(self) -> int:
        """Return how many pieces it most often takes to make a golden tensor, of those that take several."""
        counts: Counter[int] = Counter()
        for name, golden in self.partners.items():
            shapes = {piece.shape for piece in self.target.pieces[name][1].values()}
            if len(shapes) == 1 and (ours := shapes.pop()) and golden.shape and len(ours) == len(golden.shape):
                count = math.prod(golden.shape) / (math.prod(ours) or math.inf)
                if count > 1 and count.is_integer():
                    counts[int(count)] += 1
        return max(counts, key=counts.__getitem__, default=1)

    def best_meshes(self, ours: Sequence[Mesh], theirs: Sequence[Mesh]) -> tuple[Mesh, Mesh]:
        """Return the first pair, unless a later one explains a sample of tensors clearly better."""
        best, least = (ours[0], theirs[0]), math.inf
        for meshes in product(ours, theirs) if len(ours) * len(theirs) > 1 else ():
            sample = [case for _, cases in place_all(_sampled(self.cases(*meshes)), may_share=False) for case in cases]
            errors = [min(case.error, 1.0) if case.fitted else 2.0 for case in sample]
            if (unexplained := sum(error for error in errors if error > EXPLAINED)) < least - _CLEARLY:
                best, least = meshes, unexplained
            if least < _CLEARLY:
                break
        return best

    def _case(self, tensor: Tensor, grids: _Grids, golden_grids: _Grids) -> Case:
        rules = self.declared.matching(tensor.name)
        target, fixed = self._sharded(self.target, tensor, rules, grids)
        infer = any(self.declared.rules[rule] is None for rule in rules)
        partner = self.partners.get(tensor.name)
        if partner is None or not _is_array(partner):
            return Case(target, None, fixed, (), infer)
        if partner.name != tensor.name:
            rules = [*self.declared.matching(partner.name), *rules]
        golden, golden_fixed = self._sharded(self.golden, partner, rules, golden_grids)
        lost = next(iter([*self.target.problems, *self.golden.problems]), None)
        expected = any(rule in self.declared.preset and self.declared.rules[rule] is None for rule in rules)
        return Case(target, golden, fixed, golden_fixed, infer, lost and lost.removeprefix("Unreadable: "), expected)

    def _sharded(self, side: Gathered, tensor: Tensor, rules: list[str], grids: _Grids) -> tuple[ShardedTensor, Layout]:
        """Return the tensor's pieces, and what is declared of its layout, or else what the dump records."""
        ranks, pieces = side.pieces[tensor.name]
        fixed = self.declared.layout(rules)
        if len(ranks) == 1 and tensor.cuts is None:  # it may be what a mapping made of the piece
            return ShardedTensor(tensor, {ranks[0]: tensor if tensor.view else pieces[ranks[0]]}, grids(ranks)), ()
        if fixed or tensor.cuts is None:
            grid = grids(ranks)
        else:
            grid = Grid.of_cuts({rank: piece.cuts or () for rank, piece in pieces.items()})
            fixed = tuple([(cut.axis, cut.placement) for cut in tensor.cuts])
        return ShardedTensor(tensor, pieces, grid), _from_the_front(fixed, len(tensor.shape or ()))


def place_all(ops: Iterable[tuple[Op, list[Case]]], *, may_share: bool = True) -> list[tuple[Op, list[Case]]]:
    placer, placed = Placer(may_share), list(ops)
    cut_inputs: dict[str | None, set[str]] = {}
    for op, cases in placed:
        own = cut_inputs[op.name] = set()
        for case in cases:
            role = case.target.lead.role
            contracted = cut_inputs.get(op.forward, own) if role is Role.GRADIENT else own
            placer.place(case, set() if role is Role.INPUT else contracted)
            own.update(axis for axis, how in case.layout if role is Role.INPUT and isinstance(how, Shard))
    return placed


def factorings(mesh: Mesh, names: str) -> list[Mesh]:
    """Return the mesh with its axis `names[0]` as it is, then split into two and three axes in every way."""

    def splits(size: int, parts: int) -> list[tuple[int, ...]]:
        if parts == 1:
            return [(size,)]
        return [(at, *rest) for at in range(2, size) if size % at == 0 for rest in splits(size // at, parts - 1)]

    def with_sizes(sizes: tuple[int, ...]) -> Mesh:
        split = dict(zip(names, sizes, strict=False))
        return {k: v for axis, size in mesh.items() for k, v in (split if axis == names[0] else {axis: size}).items()}

    return [with_sizes(sizes) for parts in (1, 2, 3) for sizes in splits(mesh[names[0]], parts)]


def _sampled(ops: Iterator[tuple[Op, list[Case]]]) -> Iterator[tuple[Op, list[Case]]]:
    seen: set[object] = set()
    for op, cases in ops:
        kinds = {(op.phase, c.target.lead.role, c.target.lead.shape, c.golden.lead.shape): c for c in cases if c.golden}
        if kinds.keys() - seen:
            yield op, list(kinds.values())
            seen |= kinds.keys()
        if len(seen) >= _SAMPLE:
            return


def _grid(mesh: Mesh, ranks: tuple[int, ...]) -> Grid:
    return Grid.of_mesh(ranks, {axis: size for axis, size in mesh.items() if axis != STAGES})


def _is_array(tensor: Tensor) -> bool:
    return not tensor.skip and (tensor.shape is not None or tensor.damage is not None)


def _from_the_front(layout: Layout, dims: int) -> Layout:
    return tuple(
        [
            (axis, moved(how, how.dim + dims) if isinstance(how, Shard) and -dims <= how.dim < 0 else how)
            for axis, how in layout
        ]
    )
