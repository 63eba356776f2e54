"""The tokens that both sides have, in the order of the joined tensors' rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensordrift.pairing.samples.matching import Match
from tensordrift.pairing.samples.sides import Run
from tensordrift.tensors.views import Array


class Places(NamedTuple):
    """Where one side computed each token."""

    passes: Array
    slots: Array
    positions: Array  # as the model had them
    columns: Array  # of the pass


@dataclass(frozen=True, eq=False)
class Tokens:
    """Arrays with an item a token. Sequences are numbered from 0, in the golden's order."""

    sequence: Array
    position: Array  # in its sequence
    following: Array  # the id that the target went on with, or else the golden; -1 at the end
    target: Places
    golden: Places
    step: Array  # of the target's pass
    rank: Array
    call: Array
    are_texts: bool  # and not samples of another kind

    def __len__(self) -> int:
        return len(self.sequence)

    @cached_property
    def is_last(self) -> Array:
        """Whether each is the last of its sequence."""
        ends = np.zeros(self.sequence.max() + 1, int)
        np.maximum.at(ends, self.sequence, self.position)
        found: Array = self.position == ends[self.sequence]
        return found

    def words(self, at: int) -> str:
        if self.are_texts:
            return f"sequence {self.sequence[at]}, position {self.position[at]}"
        return f"sample {self.sequence[at]}"


def tokens_of(pairs: Sequence[Match], ours: Run, theirs: Run) -> Tokens:
    """Return the tokens by the target's ranks; then in the order of the side with more passes, to be read in runs."""
    numbers: dict[object, int] = {}
    columns: list[list[int]] = [[] for _ in range(9)]
    for pair in pairs:
        target, golden, length, _ = pair
        following = [*target.ids[1 : length + 1], *golden.ids[length : length + 1], -1][:length]
        own = [[numbers.setdefault(pair.sequence, len(numbers))] * length, list(range(length)), following]
        for column, items in zip(
            columns, [*own, *(each for t in (target, golden) for each in (t.passes, t.slots, t.positions))], strict=True
        ):
            column += items[:length]
    table = np.array(columns, np.int64)
    table = table[:, (table[3] >= 0) & (table[6] >= 0)]
    places = np.array([(each.step, each.rank, each.number) for each in ours.lanes[0].passes])
    busier = 3 if len(ours.feeds) >= len(theirs.feeds) else 6
    table = table[:, np.lexsort((table[busier + 1], table[busier], places[table[3], 1]))]
    step, rank, call = places[table[3]].T
    own_places, other_places = (
        Places(own[0], own[1], own[2], np.array([feed.columns for feed in run.feeds])[own[0]])
        for own, run in ((table[3:6], ours), (table[6:9], theirs))
    )
    are_texts = ours.feeds[0].ids is not None
    return Tokens(table[0], table[1], table[2], own_places, other_places, step, rank, call, are_texts)
