"""Which of the target's sequences is which of the golden's. A token is known by its sequence's ids up to it."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tensordrift.pairing.samples.feeds import is_near
from tensordrift.pairing.samples.sequences import Text
from tensordrift.tensors.views import Array

_NEIGHBOURS = 16  # in the order of ids: those with the longest common start are among them


class Match(NamedTuple):
    target: Text
    golden: Text
    length: int  # of their common start
    longest: Text | None = None  # the golden's sequence, if this is only an earlier state of it

    @property
    def sequence(self) -> Text:
        return self.longest or self.golden

    @property
    def parts(self) -> bool:
        """Whether each goes on with another token. After its end, a batch goes on feeding a sequence with pads."""
        rests = self.target.ids[self.length :], self.golden.ids[self.length :]
        return all(rests)

    def rest(self, text: Text) -> int:
        """Return how many real tokens one side has after the other has ended."""
        rest = text.ids[self.length :]
        return 0 if self.parts or len(set(rest)) <= 1 or len(set(rest[1:])) <= 1 < len(rest) - 1 else len(rest)


@dataclass
class Matching:
    pairs: list[Match] = field(default_factory=list)  # in the golden's order
    only_target: list[Text] = field(default_factory=list)
    only_golden: list[Text] = field(default_factory=list)
    earlier: list[Match] = field(default_factory=list)  # as decoding with no cache computes each start again
    repeated: list[Match] = field(default_factory=list)  # the target has them more often than the golden

    @property
    def are_same(self) -> bool:
        """Whether each side has just the other's sequences."""
        others = self.only_target or self.only_golden or self.earlier or self.repeated
        return not others and not any(
            pair.parts or pair.rest(pair.target) or pair.rest(pair.golden) for pair in self.pairs
        )


def match(ours: Sequence[Text], theirs: Sequence[Text], is_training: bool = False) -> Matching:
    found, waiting = Matching(), defaultdict(list)
    for text in reversed(theirs):
        waiting[tuple(text.ids)].append(text)
    seen, left = dict[tuple[int, ...], Text](), list[Text]()
    for text in ours:
        if waiting.get(key := tuple(text.ids)):
            seen[key] = waiting[key].pop()
            found.pairs.append(Match(text, seen[key], len(text)))
        else:
            left.append(text)
    others = [text for text in theirs if text in waiting[tuple(text.ids)]]
    left, others = _by_start(left, others, found.pairs)
    # Padding and packing that no mask or position tells of.
    left, others = _by_content(left, others, found.pairs)
    flipped: list[Match] = []
    others, left = _by_content(others, left, flipped)
    found.pairs += [Match(theirs, ours, length) for ours, theirs, length, _ in flipped]
    if not is_training:
        left, others = _earlier(left, found, 0), _earlier(others, found, 1)
    for text in left:
        if (partner := seen.get(tuple(text.ids))) is not None:
            found.repeated.append(Match(text, partner, len(text)))
        elif not _is_padding(text):
            found.only_target.append(text)
    found.only_golden = [text for text in others if not _is_padding(text)]
    found.pairs.sort(key=lambda pair: place(pair.golden))
    return found


def place(text: Text) -> tuple[int, int]:
    """Return the pass and the slot of a sequence's first known token."""
    return next(each for each in zip(text.passes, text.slots, strict=True) if each[0] >= 0)


def numbered(ours: Array, theirs: Array) -> tuple[list[int], list[int]]:
    """Return a number for each of both sides' samples, from their sketches. Equal samples have the same."""
    distinct, numbers = np.unique(theirs, axis=0, return_inverse=True)
    found = []
    for start in range(0, len(ours), 1024):
        block = ours[start : start + 1024]
        nearest = (block @ distinct.T - (distinct**2).sum(1) / 2).argmax(1)
        strangers = len(distinct) + np.arange(start, start + len(block))
        found += np.where(is_near(block, distinct[nearest]), nearest, strangers).tolist()
    return found, numbers.ravel().tolist()


def _is_padding(text: Text) -> bool:
    return (len(text) > 1 and len(set(text.ids)) == 1) or (len(text) == 1 and text.positions != [0])


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    size = min(len(first), len(second))
    differing = np.flatnonzero(np.array(first[:size]) != np.array(second[:size]))
    return int(differing[0]) if len(differing) else size


def _is_same(first: Text, second: Text, length: int) -> bool:
    """Return whether two sequences with so long a common start are one: past the prompt, or but for pads at the end."""
    if any(text.was_decoded and length >= max(text.prompt, 1) for text in (first, second)):
        return True
    shorter, longer = sorted((first, second), key=len)
    return length == len(shorter) > 1 and len(set(longer.ids[length:])) <= 1


class _Index:
    """Sequences in the order of their ids."""

    def __init__(self, texts: Sequence[Text]) -> None:
        self._texts = sorted(texts, key=lambda text: text.ids)

    def near(self, ids: list[int]) -> list[tuple[int, Text]]:
        """Return the sequences that begin most like these ids, with the length of the common start; the best first."""
        at = bisect_left(self._texts, ids, key=lambda text: text.ids)
        found = [(_common(ids, text.ids), text) for text in self._texts[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]]
        return sorted(found, key=lambda each: -each[0])

    def remove(self, text: Text) -> None:
        self._texts.remove(text)


def _by_start(ours: list[Text], theirs: list[Text], pairs: list[Match]) -> tuple[list[Text], list[Text]]:
    """Pair by the longest common start, and return what is left. Several may have been sampled from one prompt."""
    index, taken = _Index(theirs), set[Text]()
    offers = [
        (length, text, other)
        for text in ours
        for length, other in index.near(text.ids)
        if _is_same(text, other, length)
    ]
    for length, text, other in sorted(offers, key=lambda offer: (-offer[0], -len(offer[1]) - len(offer[2]))):
        if text not in taken and other not in taken:
            pairs.append(Match(text, other, length))
            taken |= {text, other}
    return [text for text in ours if text not in taken], [text for text in theirs if text not in taken]


def _earlier(texts: list[Text], found: Matching, side: int) -> list[Text]:
    """Pair the texts that begin a paired one of their own side, or go on from one that has parted. Return the rest."""
    pairs = {(pair.target, pair.golden)[side]: pair for pair in found.pairs}
    index, left = _Index(list(pairs) if texts else []), []
    for text in texts:
        near = (
            own
            for n, own in index.near(text.ids)
            if 1 < n == len(text) < len(own) or (n == len(own) and pairs[own].parts)
        )
        if (own := next(near, None)) is None:
            left.append(text)
            continue
        target, golden, length, _ = pairs[own]
        found.earlier.append(Match(*((text, golden) if side == 0 else (target, text)), min(length, len(text)), golden))
    return left


def _by_content(wholes: list[Text], parts: list[Text], pairs: list[Match]) -> tuple[list[Text], list[Text]]:
    """Pair the parts that lie inside the wholes, between pads; and return what is left."""
    index, left, taken = _Index(parts), [], set[Text]()
    for whole in wholes if parts else ():
        start, found = 0, list[Match]()
        while start < len(whole):
            rest = whole.cut(start, len(whole))
            near = (
                (length, part)
                for length, part in index.near(rest.ids)
                if all(part is not each.golden for each in found)
            )
            length, part = next(((n, p) for n, p in near if n == len(p) > 1 or _is_same(rest, p, n)), (0, None))
            if part is not None:
                is_last = length < len(part) or rest.was_decoded
                found.append(Match(rest if is_last else rest.cut(0, length), part, length))
                start = len(whole) if is_last else start + length
            elif rest.ids[0] in (whole.ids[0], whole.ids[-1]):
                start += 1
            else:
                break
        if not found or start < len(whole):
            left += [whole.cut(start, len(whole))] if found else [whole]
        pairs += found
        for each in found:
            index.remove(each.golden)
            taken.add(each.golden)
    return left if parts else wholes, [part for part in parts if part not in taken]
