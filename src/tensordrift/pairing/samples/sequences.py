"""One side's sequences, put together from its passes: each token with the pass and the slot that it was computed in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

from tensordrift.pairing.samples.feeds import Feed
from tensordrift.pairing.samples.passes import Pass

_UNKNOWN = -1  # a token that was in a cache before the dump began


@dataclass(eq=False)
class Text:
    """Lists with an item a token."""

    ids: list[int] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)  # an index into the side's passes
    slots: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # as the model was told them, or must have counted them
    prompt: int = 0  # the tokens of its first pass. The run chose any others itself

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def was_decoded(self) -> bool:
        return self.prompt < len(self)

    def cut(self, start: int, stop: int) -> "Text":
        ids, passes, slots, positions = (
            each[start:stop] for each in (self.ids, self.passes, self.slots, self.positions)
        )
        return Text(ids, passes, slots, positions, min(max(self.prompt - start, 0), stop - start))


class Texts:
    """`ends` has, for each pass, the last slot of each of its pieces: those for which a server keeps logits."""

    def __init__(self, passes: Sequence[Pass], feeds: Sequence[Feed]) -> None:
        self.all: list[Text] = []
        self.ends: list[list[int]] = []
        self._by_request: dict[object, Text] = {}
        self._open: list[Text] = []  # those of the latest pass, in its order
        self._columns = 0  # of the latest batch so far
        for at, (one, feed) in enumerate(zip(passes, feeds, strict=True)):
            if at and one.rank != passes[at - 1].rank:
                self._by_request, self._open = {}, []
            self.ends.append([])
            is_served = feed.is_flat or bool(feed.requests)
            self._add_served(at, feed) if is_served else self._add_batch(at, feed)

    def _add_batch(self, at: int, feed: Feed) -> None:
        goes_on = self._goes_on(feed)
        past = self._columns if goes_on else 0
        rows = self._open if goes_on else [Text() for _ in range(feed.rows)]
        for row in range(feed.rows):
            for number, columns in enumerate(_pieces(feed, row, goes_on)):
                if number or not rows[row]:
                    self.all.append(text := Text(prompt=len(columns)))
                    rows[row] = text
                elif feed.columns > 1 and not rows[row].was_decoded:  # a prompt in chunks
                    rows[row].prompt += len(columns)
                self._extend(rows[row], at, feed, row, columns, past)
        self._open, self._columns = rows, past + feed.columns

    def _goes_on(self, feed: Feed) -> bool:
        """Return whether the pass decodes the rows of the one before. Its positions may be the very fault."""
        if feed.rows != len(self._open):
            return False
        if feed.mask is not None:
            return bool(feed.mask.shape[1] > feed.columns) or feed.columns == 1 < self._columns
        starts = None if feed.positions is None else feed.positions[:, 0].tolist()
        return feed.columns == 1 or starts == [text.positions[-1] + 1 if text else None for text in self._open]

    def _add_served(self, at: int, feed: Feed) -> None:
        """A server's requests come and go. Each is known by its name; or else by its length, or its place."""
        pieces = list(_pieces(feed, 0, goes_on=False)) if feed.rows == 1 else []
        is_decoding = feed.positions is not None and not feed.lengths and bool((feed.positions > 0).all())
        if is_decoding and feed.positions is not None and (len(pieces) > 1 or feed.columns == len(self._open)):
            pieces = [[column] for column in range(feed.columns)]
        before, self._open = self._open, []
        for number, columns in enumerate(pieces):
            start = 0 if feed.positions is None else int(feed.positions[0, columns[0]])
            request = feed.requests[number] if len(feed.requests) == len(pieces) else None
            if request is not None:
                text = self._by_request.get(request) if start or feed.positions is None else None
            elif len(before) == len(pieces) == feed.columns and (start or feed.positions is None):
                fits = all(
                    len(each) == (feed.positions[0, k] if feed.positions is not None else -1)
                    for k, each in enumerate(before)
                )
                text = before[number] if fits else self._of_length(start, before) or before[number]
            else:
                text = self._of_length(start, before) if start else None
            if text is None:
                self.all.append(text := Text(prompt=len(columns) + start))
                for items in text.ids, text.passes, text.slots, text.positions:
                    items += [_UNKNOWN] * min(max(start, 0), 1 << 20)
            self._extend(text, at, feed, 0, columns, len(text) - columns[0])
            self._by_request[request] = text
            self._open.append(text)

    def _of_length(self, length: int, before: list[Text]) -> Text | None:
        return next((text for text in (*before, *self.all) if len(text) == length and text not in self._open), None)

    def _extend(self, text: Text, at: int, feed: Feed, row: int, columns: list[int], past: int) -> None:
        assert feed.ids is not None
        text.ids += feed.ids[row, columns].tolist()
        text.passes += [at] * len(columns)
        text.slots += [row * feed.columns + column for column in columns]
        text.positions += (
            [past + c for c in columns] if feed.positions is None else feed.positions[row, columns].tolist()
        )
        self.ends[at].append(text.slots[-1])


def _pieces(feed: Feed, row: int, goes_on: bool) -> Iterator[list[int]]:
    """Yield the columns of each sequence in a row, less its pads."""
    marks = None if feed.mask is None else feed.mask[row, -feed.columns :]
    columns = np.arange(feed.columns) if marks is None else np.flatnonzero(marks)
    if len(columns) <= 1 or goes_on:
        yield from [columns.tolist()] if len(columns) else []
        return
    begins = np.zeros(len(columns), bool)
    if feed.lengths:
        begins |= np.isin(columns, list(accumulate(feed.lengths)))
    elif feed.positions is not None:
        steps = np.diff(feed.positions[row, columns])
        begins[1:] |= (steps != 1) if feed.is_flat else (steps <= 0) & (feed.positions[row, columns[1:]] <= 2)
    if marks is not None:
        begins[1:] |= np.diff(marks[columns]) != 0
    cuts = [0, *(np.flatnonzero(begins[1:]) + 1).tolist(), len(columns)]
    yield from (columns[start:stop].tolist() for start, stop in pairwise(cuts))


def of_samples(feeds: Sequence[Feed], numbers: Sequence[int]) -> list[Text]:
    """Return a sequence of one token for each sample that is no text. `numbers` tells them apart, in order."""
    slots = [(at, row) for at, feed in enumerate(feeds) for row in range(feed.rows)]
    return [Text([number], [at], [row], [0], 1) for number, (at, row) in zip(numbers, slots, strict=True)]
