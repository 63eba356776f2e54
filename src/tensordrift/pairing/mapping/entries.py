"""Our own mapping file, as the user writes it."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from tensordrift import patterns
from tensordrift.pairing.mapping import numbers
from tensordrift.yaml_files import OneOrMore, Strict

Names = Annotated[tuple[str, ...], OneOrMore]


def _require_captured(first: str, others: Sequence[str]) -> None:
    for other in others:
        if unknown := patterns.captures(other) - patterns.captures(first):
            raise ValueError(f"{other!r} uses {{{min(unknown)}}}, which {first!r} does not capture")
        if patterns.stars(other) > patterns.stars(first):
            raise ValueError(f"{other!r} has more * than {first!r}")


class Rename(Strict):
    """Part of the target's op names, and what the golden calls it."""

    target: Annotated[str, Field(min_length=1)]
    golden: str

    @model_validator(mode="after")
    def _check(self) -> Self:
        _require_captured(self.target, [self.golden])
        return self


class Slice(Strict):
    axis: int
    start: int | None = None
    stop: int | None = None


class Split(Strict):
    """One of the parts that an axis is cut into. Each of `groups` equal runs holds a piece of every part."""

    axis: int
    sizes: Annotated[tuple[PositiveInt, ...], Field(min_length=2)]  # exact, or in proportion
    part: Annotated[int, Field(ge=0)]
    groups: PositiveInt = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.part >= len(self.sizes):
            raise ValueError(f"parts count from 0, so {len(self.sizes)} sizes have no part {self.part}")
        return self


class Rotary(Strict):
    """Reorders each head. RoPE turns the pairs (i, i + width / 2) in halves, and (2i, 2i + 1) interleaved."""

    axis: int
    head_width: Annotated[int, Field(gt=0, multiple_of=2)]
    to: Literal["interleaved", "halves"]


class Step(Strict):
    """One way of rearranging. `concatenate` and `sum` make several tensors one; the others apply to each."""

    transpose: tuple[int, ...] | None = None
    reshape: tuple[int, ...] | None = None
    slice: Slice | None = None
    split: Split | None = None
    rotary: Rotary | None = None
    concatenate: int | None = None
    sum: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_word(cls, data: Any) -> Any:
        return {data: () if data == "transpose" else True} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise ValueError("a step is exactly one of: transpose, reshape, slice, split, rotary, concatenate, sum")
        return self

    @property
    def joins(self) -> bool:
        return self.concatenate is not None or bool(self.sum)

    @property
    def cut(self) -> Slice | Split | None:
        """The part of a tensor that the step takes, if it does not take all."""
        return self.slice or self.split


class Source(Strict):
    """One side of a rule: tensors by name, and the steps that make one tensor of them."""

    name: Annotated[Names, Field(min_length=1)]
    steps: Annotated[tuple[Step, ...], OneOrMore] = ()

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str | list) else data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.name) > 1 and not any(step.joins for step in self.steps):
            raise ValueError("several names need a step that joins them: concatenate or sum")
        return self


class TensorRule(Strict):
    target: Source
    golden: Source

    @model_validator(mode="after")
    def _check(self) -> Self:
        first, *others = map(numbers.plain, (*self.target.name, *self.golden.name))
        _require_captured(first, others)
        return self


class Padding(Strict):
    """Leaves out the positions where a mask is 0."""

    mask: str  # the name of a tensor in either dump, or a .npy file
    match: Names = ("*",)
    axes: tuple[int, ...] | None = None  # of the tensor, that the mask spans; its first ones by default


class OfOneSide(Strict):
    """What to ignore of the target alone, or of the golden alone."""

    target: Names = ()
    golden: Names = ()


def _pattern_or_sides(entry: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Return the entry, checked as the one form that it has: a union's error would speak of both."""
    if not isinstance(entry, str | dict):
        raise ValueError("give a pattern in quotes, or {target: PATTERN} or {golden: PATTERN}")
    return handler(entry) if isinstance(entry, str) else OfOneSide.model_validate(entry)


class MappingFile(Strict):
    by_name: bool = True
    rename: Annotated[tuple[Rename, ...], OneOrMore] = ()
    tensors: Annotated[tuple[TensorRule, ...], OneOrMore] = ()
    padding: Annotated[tuple[Padding, ...], OneOrMore] = ()
    ignore: Annotated[tuple[Annotated[str | OfOneSide, WrapValidator(_pattern_or_sides)], ...], OneOrMore] = ()
