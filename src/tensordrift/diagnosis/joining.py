"""The judgement of a run, from those of its slices of ranks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from tensordrift.diagnosis.faults import Fault, Judgement

_ALIKE = 3  # remarks of one kind, each of another slice
_KIND = 24  # characters: the start of a remark tells its kind, or else names a tensor


def joined(judgements: Sequence[Judgement], ranks: Sequence[str]) -> Judgement:
    """Return the faults, problems and notes of all slices, whose ranks are given in words. It has no columns."""
    problems, notes = ([getattr(each, name) for each in judgements] for name in ("problems", "notes"))
    return Judgement({}, list(_faults(judgements)), remarks(problems, ranks), remarks(notes, ranks))


def remarks(of_slices: Sequence[Sequence[str]], ranks: Sequence[str] = ()) -> list[str]:
    """Return the slices' remarks, a few of each kind. Given `ranks`, one that only some make says whose it is."""
    makers, kinds = defaultdict(list), defaultdict(list)
    for number, texts in enumerate(of_slices):
        for text in dict.fromkeys(texts):
            makers[text].append(number)
    for text, numbers in makers.items():
        more = f" and {len(numbers) - 1:,} more groups of ranks" * (len(numbers) > 1)
        is_clear = not ranks or len(numbers) == len(of_slices) or re.search(r"rank \d", text)
        placed = text if is_clear else f"In rank {ranks[numbers[0]]}{more}: {text}"
        kinds[re.sub(r"[\d,]+", "", text)[:_KIND]].append(placed)
    return [text for texts in kinds.values() for text in texts[:_ALIKE]]


def _faults(judgements: Sequence[Judgement]) -> Iterator[Fault]:
    """Yield the faults, earliest first. Of those that are one, the earliest stands for the others."""
    families = set()
    for fault in sorted(chain.from_iterable(each.faults for each in judgements), key=lambda fault: fault.when):
        if fault.family not in families:
            yield fault
        families |= {fault.family} - {None}
