"""Which row of a tensor is which token's. Only its shapes tell, in all of its passes together."""

from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensordrift.pairing.samples.feeds import Feed
from tensordrift.pairing.samples.tokens import Places
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.views import Array


class Order(IntEnum):
    """With B rows and T columns in the batch."""

    BATCH_FIRST = auto()  # [B, T, ...]
    TOKENS_FIRST = auto()  # [T, B, ...]
    FLAT = auto()  # [B × T, ...]
    HEADS_FIRST = auto()  # [B, heads, T, width]
    LAST_FEW = auto()  # [B, fewer than T, ...], as `generate` keeps the logits of a prompt
    LAST = auto()  # [sequences, ...]: of the last token, or of the sequence as a whole
    BUT_LAST = auto()  # [B, T - 1, ...]: of each token that has a next one, as log-probabilities are
    SHARED = auto()  # [1, T, ...] or [T, ...]: the same for every row


class Layout(NamedTuple):
    features: Shape
    orders: tuple[Order | None, ...]  # in each pass; None where the tensor is absent
    kept: tuple[int, ...]  # of LAST_FEW, the columns in each pass


class Layouts:
    """The layouts of one side's tensors."""

    def __init__(self, feeds: Sequence[Feed], ends: Sequence[Sequence[int]], places: Places, is_last: Array) -> None:
        """`is_last` marks the last token that both sides have of each sequence."""
        self._batches = [
            (feed.rows, feed.columns, len(own), feed.ids is not None) for feed, own in zip(feeds, ends, strict=True)
        ]
        self._places, self._is_last = places, is_last
        sizes = np.array([batch[:2] for batch in self._batches])
        self._rows, self._columns = sizes[places.passes].T
        self._row, self._column = np.divmod(places.slots, self._columns)
        pieces = {(at, slot): number for at, own in enumerate(ends) for number, slot in enumerate(own)}
        self._piece = np.array(
            [pieces.get(key, -1) for key in zip(places.passes.tolist(), places.slots.tolist(), strict=True)], int
        )
        # A row that ends in pads which no mask tells of is still pooled into one result.
        rows = places.passes * (sizes[:, 0].max() + 1) + self._row
        _, row, count = np.unique(rows[is_last], return_inverse=True, return_counts=True)
        is_whole = np.array([batch[0] == batch[2] and batch[1] > 1 for batch in self._batches])[places.passes[is_last]]
        pooled = np.flatnonzero(is_last)[is_whole & (count[row] == 1)]
        self._piece[pooled] = self._row[pooled]
        self.of, self.rows = lru_cache(1024)(self._of), lru_cache(64)(self._rows_of)

    def _of(self, shapes: tuple[Shape | None, ...]) -> list[Layout]:
        """Return the layouts that fit a tensor's shape in every pass, the likeliest first."""
        pairs = zip(shapes, self._batches, strict=True)
        options = [None if shape is None else _options(shape, *batch) for shape, batch in pairs]
        telling = max((at for at, each in enumerate(options) if each is not None), key=lambda at: self._batches[at][1])
        found = []
        for features in options[telling] or ():
            if all(each is None or features in each for each in options):
                orders = tuple([(each and each[features]) or None for each in options])
                both = zip(shapes, orders, strict=True)
                kept = tuple([shape[1] if shape and order is Order.LAST_FEW else 0 for shape, order in both])
                found.append(Layout(features, orders, kept))
        return found

    def _rows_of(self, orders: tuple[Order | None, ...], kept: tuple[int, ...]) -> Array:
        """Return each token's row in the tensor of its pass, or -1."""
        order = np.array([each or 0 for each in orders])[self._places.passes]
        few = np.array(kept)[self._places.passes]
        among_last = self._column - (self._columns - few)
        has_next = ~self._is_last & (self._column < self._columns - 1)
        rows = {
            Order.TOKENS_FIRST: self._column * self._rows + self._row,
            Order.LAST_FEW: np.where(among_last >= 0, self._row * few + among_last, -1),
            Order.LAST: self._piece,
            Order.BUT_LAST: np.where(has_next, self._row * (self._columns - 1) + self._column, -1),
            Order.SHARED: self._column,
            0: -1,
        }
        return np.select([order == each for each in rows], list(rows.values()), self._places.slots)


@lru_cache(maxsize=4096)
def _options(shape: Shape, rows: int, columns: int, pieces: int, has_tokens: bool) -> dict[Shape, Order]:
    """Return the shapes that a row could have, each with the order that gives it."""
    found: dict[Shape, Order] = {}
    for features, order in _of_tokens(shape, rows, columns, pieces) if has_tokens else _of_samples(shape, rows):
        found.setdefault(features, order)
    return found


def _of_samples(shape: Shape, rows: int) -> Iterator[tuple[Shape, Order]]:
    if shape[:1] in ((rows,), (1,)):
        yield shape[1:], Order.FLAT if shape[0] == rows else Order.SHARED


def _of_tokens(shape: Shape, rows: int, columns: int, pieces: int) -> Iterator[tuple[Shape, Order]]:
    if len(shape) >= 4 and shape[-2:] == (columns, columns):  # scores, whose keys lie elsewhere in each layout
        return
    if shape[:2] == (rows, columns):
        yield shape[2:], Order.BATCH_FIRST
    if shape[:2] == (columns, rows):
        yield shape[2:], Order.TOKENS_FIRST
    if shape[:1] == (rows * columns,):
        yield shape[1:], Order.FLAT
    if len(shape) == 4 and (shape[0], shape[2]) == (rows, columns):
        yield (shape[1], shape[3]), Order.HEADS_FIRST
    if shape[:2] == (1, columns):
        yield shape[2:], Order.SHARED
    is_shifted = shape[:2] == (rows, columns - 1) and columns > 2
    if len(shape) == 3 and shape[0] == rows and shape[1] < columns and not is_shifted:
        yield shape[2:], Order.LAST_FEW
    if shape[:1] == (pieces,) and len(shape) <= 2:
        yield shape[1:], Order.LAST
    if is_shifted and len(shape) <= 3:
        yield shape[2:], Order.BUT_LAST
    if shape[:1] == (columns,):
        yield shape[1:], Order.SHARED
