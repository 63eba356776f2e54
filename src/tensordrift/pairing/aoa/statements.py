"""Statements, and the errors that they can hold."""

from enum import StrEnum
from typing import NamedTuple

from tensordrift.errors import InputError

NOTHING = "_"  # the left of an added key, and the right of a removed one


class Flaw(StrEnum):
    SYNTAX = "syntax"
    ATTRIBUTE = "attribute"
    UNDEFINED = "undefined"
    MACRO = "macro"
    SHAPE = "shape"
    DTYPE = "dtype"


class Line(NamedTuple):
    path: str
    number: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    def error(self, flaw: Flaw, cause: str) -> InputError:
        return InputError(f"{self.place}: {flaw} error: {cause}\n    {self.text:.300}")


class Name(NamedTuple):
    text: str
    transposed: bool = False
    numbers: range | None = None  # of `name[a:b]`, until macros are expanded


class Options(NamedTuple):
    axis: int | None = None
    permute: tuple[int, ...] | None = None  # empty: all axes reversed
    dtype: str | None = None  # to cast to
    src_dtype: str | None = None  # to cast to in reverse
    fused: str | None = None
    num_heads: int | None = None
    num_key_value_groups: int | None = None


class Statement(NamedTuple):
    left: tuple[Name, ...]
    right: tuple[Name, ...]
    options: Options
    line: Line

    def backwards(self) -> "Statement":
        """The statement that undoes this one. A name on its right may be transposed."""
        options = self.options
        if options.dtype and not options.src_dtype:
            raise self.line.error(Flaw.ATTRIBUTE, "dtype= cannot be reversed. Write src_dtype= and dst_dtype=.")
        permute = options.permute and tuple(sorted(range(len(options.permute)), key=options.permute.__getitem__))
        undone = options._replace(permute=permute, dtype=options.src_dtype, src_dtype=options.dtype)
        return Statement(self.right, self.left, undone, self.line)
