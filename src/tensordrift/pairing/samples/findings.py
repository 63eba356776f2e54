"""What the samples themselves show: some that one side lacks, wrong positions, and sequences that part."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensordrift.formats.records import CrossCheck, Op, Tensor
from tensordrift.pairing.parts import number_ranges
from tensordrift.pairing.samples.matching import Match, Matching, place
from tensordrift.pairing.samples.passes import Pass
from tensordrift.pairing.samples.sequences import Text
from tensordrift.pairing.samples.tokens import Tokens
from tensordrift.pairing.traces import OpPair
from tensordrift.vocabulary import Kind, Phase, Role, Side

_SHOWN = 3


def finding(name: str, kind: Kind, words: str, found: object, wanted: object, phase: Phase = Phase.FORWARD) -> OpPair:
    """Return a row of two plain values, which the judge takes for a fault as they differ."""
    ours, theirs = (Tensor(name, "", Role.OUTPUT, "str", scalar=str(each)) for each in (found, wanted))
    op = Op(name, name, [ours], phase=phase)
    return OpPair(op, op, [(ours._replace(check=CrossCheck(kind, words)), theirs)])


class Samples:
    """Words for the samples that are not matched one to one."""

    def __init__(
        self, found: Matching, passes: dict[Side, Sequence[Pass]], columns: dict[Side, list[int]], are_texts: bool
    ) -> None:
        self._found, self._passes, self._columns = found, passes, columns
        self._noun = "sequence" if are_texts else "sample"

    def lacking(self) -> list[str]:
        words = []
        for side, other, texts in (
            (Side.GOLDEN, Side.TARGET, self._found.only_golden),
            (Side.TARGET, Side.GOLDEN, self._found.only_target),
        ):
            if texts:
                has = (
                    "no rank of the target took"
                    if other is Side.TARGET and self._ranks(other) > 1
                    else f"the {other} lacks"
                )
                words.append(f"{has} {len(texts):,} of the {side}'s {self._noun}s: {self._some(side, texts)}")
        return words

    def repeated(self) -> list[str]:
        if not (repeats := self._found.repeated):
            return []
        first = next(pair.target for pair in self._found.pairs if pair.golden is repeats[0].golden)
        places = " and in ".join(self._place(Side.TARGET, text) for text in (first, repeats[0].target))
        return [f"the target took {len(repeats):,} of the golden's {self._noun}s twice, as in {places}"]

    def rests(self) -> Iterator[tuple[Side, int, str]]:
        """Yield each side that goes on after the other has ended, with the number of such tokens."""
        for side in Side:
            rests = [pair.rest(pair.target if side is Side.TARGET else pair.golden) for pair in self._found.pairs]
            if count := sum(rests):
                which = number_ranges(number for number, rest in enumerate(rests) if rest)
                yield side, count, f"Only the {side} has the last {count:,} tokens of sequence {which:.60}."

    def _ranks(self, side: Side) -> int:
        return len({one.rank for one in self._passes[side]})

    def _some(self, side: Side, texts: Sequence[Text]) -> str:
        more = f"; and {len(texts) - _SHOWN:,} more" * (len(texts) > _SHOWN)
        return "; ".join(self._place(side, text) + self._start(text) for text in texts[:_SHOWN]) + more

    def _start(self, text: Text) -> str:
        return f", which begins {' '.join(map(str, text.ids[:6]))}" if self._noun == "sequence" else ""

    def _place(self, side: Side, text: Text) -> str:
        at, slot = place(text)
        passes = self._passes[side]
        parts = [f"row {slot // self._columns[side][at]}"]
        for word, field in ("call", "number"), ("rank", "rank"), ("step", "step"):
            if len({getattr(one, field) for one in passes}) > 1:
                parts.append(f"{word} {getattr(passes[at], field)}")
        return " of ".join(parts)


def shifted(tokens: Tokens) -> np.ndarray:
    """Return the tokens whose position is shifted between the sides, other than their sequence's first is."""
    shift = tokens.target.positions - tokens.golden.positions
    order = np.lexsort((tokens.position, tokens.sequence))
    firsts = order[np.searchsorted(tokens.sequence[order], tokens.sequence)]
    found: np.ndarray = order[(shift != shift[firsts])[order]]
    return found


def wrong_positions(tokens: Tokens) -> list[OpPair]:
    """Return a finding if tokens lie at other distances from each other. Rotary embeddings see only those."""
    if not len(wrong := shifted(tokens)):
        return []
    ours, theirs = tokens.target.positions[wrong[0]], tokens.golden.positions[wrong[0]]
    words = (
        f"{len(wrong):,} tokens were given wrong positions, first in {tokens.words(wrong[0])}: {ours} against {theirs}"
    )
    return [finding("positions", Kind.ARGUMENT, words, ours, theirs)]


def parted(pairs: Sequence[Match]) -> list[tuple[int, Match]]:
    """Return the sequences whose sides go on with other tokens, with their numbers."""
    numbers: dict[Text, int] = {}
    numbered = [(numbers.setdefault(pair.sequence, len(numbers)), pair) for pair in pairs]
    return [(number, pair) for number, pair in numbered if pair.parts and pair.longest is None]
