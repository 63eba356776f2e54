"""Facts of the whole run, for a judge who may see only some of its ranks.

A large run is judged in slices of ranks. Where the method needs the others, it asks a question: it gives its slice's
part, and a function that answers every slice from all the parts. The slices are judged again until no answer changes.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensordrift.diagnosis.arrays import Indices, Numbers

V = TypeVar("V")
R = TypeVar("R")

Answering = Callable[[list[V]], Sequence[R]]  # it must pickle

_MOST_PASSES = 12  # a run takes two to four


class Whole:
    """A run that is judged at once. It answers each question from its own part."""

    is_slice = False
    has_answers = True  # False the first time that a slice is judged

    def ask(self, question: str, answering: Answering[V, R], part: V) -> R:
        """Return this slice's answer. Only the slices that ask a question have a part in its answers."""
        return answering([part])[0]

    def agreed(self, question: str, function: Callable[[list[V]], R], part: V) -> R:
        """Return a function of all slices' parts."""
        return self.ask(question, partial(_for_all, function), part)

    def any(self, question: str, holds: object) -> bool:
        return self.agreed(question, any, bool(holds))

    def largest(self, question: str, keys: Indices, values: Numbers) -> Numbers:
        """Return the largest value that any slice has for each of the keys, which are distinct."""
        return self.ask(question, partial(_by_key, np.maximum), (keys, values)) if self.is_slice else values

    def sums(self, question: str, keys: Indices, values: Numbers) -> Numbers:
        """Return the sum of all slices' values for each of the keys, which are distinct."""
        return self.ask(question, partial(_by_key, np.add), (keys, values)) if self.is_slice else values


AT_ONCE = Whole()


class Question(NamedTuple):
    answering: Answering[Any, Any]
    part: Any
    answer: Any  # that the slice went on with


Questions = dict[str, Question]
Answers = dict[str, Any]


class Slice(Whole):
    """Some ranks of a run. A question with no answer yet is answered from the slice's own part."""

    is_slice = True

    def __init__(self, answers: Answers | None) -> None:
        self._answers, self.has_answers = answers or {}, answers is not None
        self.asked: Questions = {}

    def ask(self, question: str, answering: Answering[V, R], part: V) -> R:
        answer: R = self._answers[question] if question in self._answers else answering([part])[0]
        self.asked[question] = Question(answering, part, answer)
        return answer


def settle(count: int, judge: Callable[[dict[int, Answers | None]], Sequence[Questions]]) -> bool:
    """Return whether the slices came to agree. `judge` takes some slices' answers, and returns their questions."""
    due: dict[int, Answers | None] = dict.fromkeys(range(count))
    asked: dict[int, Questions] = {}
    for turn in range(_MOST_PASSES):
        asked |= zip(due, judge(due), strict=True)
        found, misled = _answers(list(asked.values()))
        if not (due := {number: found[number] for number in (misled if turn else range(count))}):
            return True
    return False


def _answers(asked: Sequence[Questions]) -> tuple[list[Answers], list[int]]:
    """Return each slice's answers, and the numbers of the slices that went on with other ones."""
    found: list[Answers] = [{} for _ in asked]
    askers, misled = defaultdict(list), set()
    for number, questions in enumerate(asked):
        for question in questions:
            askers[question].append(number)
    for question, numbers in askers.items():
        own = [asked[number][question] for number in numbers]
        for number, given, answer in zip(numbers, own, own[0].answering([each.part for each in own]), strict=True):
            found[number][question] = answer
            if not _is_same(answer, given.answer):
                misled.add(number)
    return found, sorted(misled)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second, equal_nan=True)
    return bool(first == second)


def _for_all(function: Callable[[list[V]], R], parts: list[V]) -> list[R]:
    return [function(parts)] * len(parts)


def _by_key(fold: np.ufunc, parts: list[tuple[Indices, Numbers]]) -> list[Numbers]:
    keys, values = (np.concatenate(each) for each in zip(*parts, strict=True))
    distinct, owners = np.unique(keys, return_inverse=True)
    folded = np.zeros((len(distinct), *values.shape[1:]), values.dtype)
    fold.at(folded, owners, values)
    return like(parts, folded[owners])


def like(parts: Sequence[Sequence[Any]], joined: Numbers) -> list[Numbers]:
    """Return an array of all slices' items, cut into theirs. Each part's first array has an item for each."""
    return np.split(joined, np.cumsum([len(part[0]) for part in parts])[:-1])
