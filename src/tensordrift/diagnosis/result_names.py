"""What names tell of a model's results, in a dump that gives no order of execution."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

# These are for Arrow as well.
INPUTS = r"(?i)(^|/)(inputs?|(input|position|token_type)_ids|positions|(attention|attn)_mask|labels)$"
INDICES = r"(?i)(^|[^a-z])(ids|indices|positions)$"
LOSS = r"(?i:(^|[^a-z])(loss|losses|nll|cross_?entropy)([^a-z]|$))|Loss|CrossEntropy"
LOGITS = r"(?i)^([^0-9]*[./]|[0-9]+_)?(lm_|final_|output_|model_)?logits([._][0-9]+)?$"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_NUMBERED = re.compile(r"(\D*)(\d{1,18})(.*)", re.DOTALL)
_SLOT = re.compile(r"(:output)?:\d+$")  # of a graph's op


def _words(name: str) -> set[str]:
    """Return the words of a name, less those of its file or folder."""
    return {word.lower() for word in _WORD.findall(_SLOT.sub("", name).rpartition("/")[2])}


_RESULTS = _words(
    "logit logits logprobs logps prob probs probabilities softmax scores pred preds prediction predictions result "
    "results out output outputs y final last head classifier"
)
_NEAR_THE_END = _words("norm ln fc pooler pooled")
_NEUTRAL = _words("model lm log hidden state states token tokens ids")
_NO_RESULTS = _words("input inputs mask position positions label labels weight bias cache cos sin freq freqs")


class Unordered(NamedTuple):
    results: list[str]  # named as such, or of the last layers
    unplaced: list[str]  # which may be results, as nothing shows that the run reached its end


def among_unordered(unchecked: Sequence[str], compared: Collection[str]) -> Unordered:
    """Return the unchecked tensors that are, or may be, results. Both lists hold the names of one side."""
    layers = _Layers(unchecked, compared)
    others = [name for name in unchecked if not layers.holds(name) and not _lies_in(name, compared)]
    if any(_is_a_result(name) for name in compared if not layers.holds(name)):
        return Unordered(list(filter(_is_a_result, others)), [])
    others = [name for name in others if not _words(name) & _NO_RESULTS]
    results = [name for name in unchecked if layers.holds(name) and layers.is_past_the_end(name)]
    results += [name for name in others if _words(name) & (_RESULTS | _NEAR_THE_END)]
    is_a_stray = len(others) == 1 and any(map(layers.holds, compared))
    return Unordered(results, [] if is_a_stray else others)


def _is_a_result(name: str) -> bool:
    """Return whether the name says so beyond doubt: `final_output` does, and `attn_output` does not."""
    words = _words(name)
    return bool(re.search(LOSS, name) or (words & _RESULTS and words <= _RESULTS | _NEAR_THE_END | _NEUTRAL))


class _Layers:
    """The series among the names: those that share the text before their first number, and not all the number."""

    def __init__(self, unchecked: Sequence[str], compared: Collection[str]) -> None:
        numbers, self._last, self._parts = defaultdict(set), dict[str, int](), set[tuple[str, str]]()
        for before, number, _ in filter(None, map(_split, (*unchecked, *compared))):
            numbers[before].add(number)
        for before, number, after in filter(None, map(_split, compared)):
            self._last[before] = max(number, self._last.get(before, 0))
            self._parts.add((before, after))
        self._series = {before for before in self._last if len(numbers[before]) > 1}

    def holds(self, name: str) -> bool:
        return (found := _split(name)) is not None and found[0] in self._series

    def is_past_the_end(self, name: str) -> bool:
        """Return whether its layer lies beyond the last compared one; or is that one, and others have this part."""
        before, number, after = _split(name) or ("", 0, "")
        return number > self._last[before] or (number == self._last[before] and (before, after) in self._parts)


def _split(name: str) -> tuple[str, int, str] | None:
    found = _NUMBERED.fullmatch(_SLOT.sub("", name))
    return (found[1], int(found[2]), found[3]) if found else None


def _lies_in(name: str, compared: Collection[str]) -> bool:
    """Return whether a compared tensor is named as a module around it: `attn` for `attn.scores`."""
    return any(name[: dot.start()] in compared for dot in re.finditer(r"[./]", name))
