"""The dim_trans algebra: a reshape as one expression for each output dim, and Paddle's way of carrying shards by it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.transforms import settle

DimsMapping = tuple[tuple[int, ...], ...]  # for each dim of a tensor, the mesh axes that cut it, the outermost first


@dataclass(frozen=True)
class InputDim:
    dim: int


@dataclass(frozen=True)
class Singleton:
    """A new dim of size 1."""


@dataclass(frozen=True)
class Flatten:
    dims: tuple[int, ...]  # merged, the first outermost


@dataclass(frozen=True)
class Split:
    """One factor of `source`, which is cut into these sizes."""

    source: InputDim | Flatten
    sizes: Shape
    factor: int


DimTrans = InputDim | Singleton | Flatten | Split


def settled(source: Shape, target: Sequence[int]) -> Shape:
    """A 0 copies the source's size at the same position, and one -1 takes what is left."""
    if 0 in target[len(source) :]:
        raise ValueError(f"a 0 in {list(target)} lies past the end of shape {list(source)}")
    return settle([size or source[at] for at, size in enumerate(target)], math.prod(source))


def dim_trans(source: Shape, target: Sequence[int]) -> list[DimTrans]:
    """The expressions of reshaping a tensor that is not empty."""
    target = settled(source, target)
    found: list[DimTrans] = []
    at = 0
    while len(found) < len(target):
        size, wanted = source[at] if at < len(source) else 1, target[len(found)]
        if wanted == 1:
            kept = size == 1 and at < len(source)
            found.append(InputDim(at) if kept else Singleton())
            at += kept
        elif size == 1:
            at += 1
        else:
            taken, made = _equal_products(source[at:], target[len(found) :])
            found += _factors(tuple(dim for dim in range(at, at + taken) if source[dim] > 1), made)
            at += taken
    return found


def propagate(
    source: Shape, target: Sequence[int], mapping: DimsMapping, mesh: Shape, *, co_shard: bool
) -> tuple[DimsMapping, DimsMapping]:
    """Paddle's answer: the mapping that the input must first be moved to, and then the output's.

    Only the co-shard variant is always true to the data. The plain one can be false even where it moves nothing.
    """

    def carriers(expression: DimTrans) -> Sequence[int]:
        match expression:
            case InputDim(dim):
                return [dim]
            case Flatten(dims):
                return sharded_prefix(dims, source[dims[0]] if co_shard else 0)
            case Split(merged, sizes, 0):
                dims = merged.dims if isinstance(merged, Flatten) else (merged.dim,)
                if co_shard:
                    return sharded_prefix(dims, math.gcd(source[dims[0]], sizes[0]))
                return sharded_prefix(dims[:1], sizes[0])
        return []

    def sharded_prefix(dims: Sequence[int], multiple: int) -> Sequence[int]:
        """The longest whose number of shards divides `multiple`; every number divides 0."""
        prefix = list(takewhile(lambda dim: mapping[dim], dims))
        while multiple % math.prod(mesh[axis] for dim in prefix for axis in mapping[dim]):
            prefix.pop()
        return prefix

    moved: list[tuple[int, ...]] = [()] * len(source)
    output = []
    for dims in map(carriers, dim_trans(source, target)):
        output.append(tuple(axis for dim in dims for axis in mapping[dim]))
        if dims:
            moved[dims[0]] = output[-1]
    return tuple(moved), tuple(output)


def _equal_products(source: Shape, target: Shape) -> tuple[int, Shape]:
    """How many leading source dims, and which leading target sizes, first hold as many elements."""
    taken = made = 1
    while (ours := math.prod(source[:taken])) != (theirs := math.prod(target[:made])):
        taken, made = taken + (ours < theirs), made + (ours > theirs)
    return taken, target[:made]


def _factors(dims: tuple[int, ...], made: Shape) -> list[DimTrans]:
    merged = InputDim(dims[0]) if len(dims) == 1 else Flatten(dims)
    sizes = tuple(size for size in made if size > 1)
    factors = iter([Split(merged, sizes, factor) for factor in range(len(sizes))] if len(sizes) > 1 else [merged])
    return [Singleton() if size == 1 else next(factors) for size in made]
