"""A trace of loose tensors: activations in their order, then gradients in theirs, then all that has no known place."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from tensordrift.formats.entries import Entry
from tensordrift.formats.folders import natural
from tensordrift.formats.order import steps, words
from tensordrift.formats.order.arranging import Place, arranged, backwards
from tensordrift.formats.order.words import Content
from tensordrift.formats.records import Op, Trace
from tensordrift.vocabulary import Phase, Role

_COUNTER = re.compile(r"((?:.*/)?)([0-9]{1,18})[^/]*(?:/.*)?", re.DOTALL)
_LAYER = re.compile(r"([^#]*)#(\d+) ")
_COMPUTED = re.compile(r"\b(?:out|hidden|logits|loss|acts?|activations?) ")
_RESULTS = 70  # the time from which a model's parts are its head and what follows it


class Held(NamedTuple):
    """The tensors of one file."""

    stem: str  # what their names begin with; nothing, in a file that was given by itself
    entries: Sequence[Entry]
    keeps_order: bool  # whether such a file lists its keys as they were added
    title: str = ""  # the name of a file that was given by itself
    is_timed: bool = False  # its keys are known to have been added as their tensors were computed


class _Loose(NamedTuple):
    name: str
    entry: Entry
    content: Content
    text: str  # the words that place it


def trace(files: Sequence[Held], *, lone: bool = False) -> Trace:
    """Return an op for each tensor."""
    tensors: list[_Loose] = []
    by_keys = False
    for file in files:
        own = _tensors(file)
        if file.is_timed or (file.keeps_order and _keys_tell([each.entry.key for each in own if _is_activation(each)])):
            stem, by_keys = words.spelled(file.stem), True
            own = [t._replace(text=f"{stem}layer {at} ") if _is_activation(t) else t for at, t in enumerate(own)]
        tensors += own
    tensors = sorted(tensors if by_keys else _as_state_dict(tensors), key=lambda tensor: natural(tensor.name))
    computed = [each for each in tensors if each.content is not Content.STATE and _is_number(each)]
    if is_counted := _are_counted(computed):
        # A gradient may be as far off as the whole forward pass, so one that comes before its end counts as part of it.
        end = max((at for at, each in enumerate(computed) if each.content is Content.ACTIVATION), default=0)
        ops = [_op(each._replace(content=Content.ACTIVATION) if at < end else each) for at, each in enumerate(computed)]
    else:
        forward = [tensor for tensor in computed if tensor.content is Content.ACTIVATION]
        backward = [tensor for tensor in computed if tensor.content is not Content.ACTIVATION]
        ops = [*_placed(forward, is_backward=False), *_placed(backward, is_backward=True)]
    ordered, placed = any(op.is_placed for op in ops), {op.name for op in ops}
    ops += [_op(tensor)._replace(is_placed=False) for tensor in tensors if tensor.name not in placed]
    flat = {tensor.name for tensor in tensors if tensor.entry.is_flat}
    weights = {tensor.name for tensor in tensors if tensor.content is Content.STATE}
    return Trace(ops, ordered, lone, by_names=not (by_keys or is_counted), flat=flat, weights=weights)


def _tensors(file: Held) -> list[_Loose]:
    of_gradients = "grad " if words.content(words.spelled(file.title)) is Content.GRADIENT else ""
    names = ["/".join(filter(None, (file.stem, entry.key))) or file.title for entry in file.entries]
    texts = [of_gradients + words.spelled(name) for name in names]
    contents = map(words.content, texts)
    return _as_state_dict(list(map(_Loose, names, file.entries, contents, map(words.without_grad, texts))))


def _as_state_dict(tensors: list[_Loose]) -> list[_Loose]:
    """Return the tensors, all as weights if they are a state dict. Some of its keys, as `pos_embed`, do not say so."""
    weights = [each.name for each in tensors if each.content is Content.STATE]
    others = [each for each in tensors if each.content is Content.ACTIVATION]
    if len(weights) <= len(others):
        return tensors
    modules = {name[: dot.start()] for name in weights for dot in re.finditer(r"[./]", name)}
    if any(each.name in modules or _COMPUTED.search(each.text) for each in others):
        return tensors
    return [each._replace(content=Content.STATE) if each.content is Content.ACTIVATION else each for each in tensors]


def _is_number(tensor: _Loose) -> bool:
    """Return whether it may have been computed. Text and foreign objects beside the tensors were not."""
    return bool(tensor.entry.view or tensor.entry.damage or isinstance(tensor.entry.scalar, float))


def _is_activation(tensor: _Loose) -> bool:
    return tensor.content is Content.ACTIVATION and _is_number(tensor)


def _keys_tell(keys: list[str]) -> bool:
    """Return whether the keys seem to have been added as their tensors were computed."""
    if keys in (sorted(keys), sorted(keys, key=natural), sorted(keys, key=str.lower)):
        return False
    if any(later.startswith(f"{key}.") for key, later in pairwise(keys)):  # a module is listed before its parts
        return False
    layers: dict[str, list[int]] = defaultdict(list)
    reached = 0.0
    for text in words.with_layers(list(map(words.spelled, keys))):
        if layer := _LAYER.match(text):
            layers[layer[1]].append(int(layer[2]))
        known = (steps.STACK, "") if layer else steps.first_step(text, steps.MODEL)
        if known and (layer or not known[1]):
            # As in a model's output, which lists the loss, then the logits, then the hidden states.
            if known[0].latest < reached >= _RESULTS:
                return False
            reached = max(reached, known[0].earliest, _RESULTS * (text == "out "))
    return not any(map(_starts_again, layers.values()))


def _starts_again(numbers: list[int]) -> bool:
    """Return whether the layers are listed more than once, as when each kind of tensor has a list of its own."""
    first, last = min(numbers), max(numbers)
    return first == numbers[0] < last and first in numbers[numbers.index(last) :]


def _are_counted(tensors: Sequence[_Loose]) -> bool:
    """Return whether each name begins with a number of its own, as `007_attn` does."""
    found = [_COUNTER.fullmatch(tensor.name) for tensor in tensors]
    starts = {(each[1], int(each[2])) for each in found if each}
    return len(starts) == len(tensors) > 1 and len({folder for folder, _ in starts}) == 1


def _placed(tensors: Sequence[_Loose], *, is_backward: bool) -> Iterator[Op]:
    """Yield the ops of the tensors that their words place."""
    texts = words.with_layers([tensor.text for tensor in tensors])
    places = backwards(arranged(texts)) if is_backward else arranged(texts)
    # With no layers between them, `input` and `logits` are in order, but one says nothing of the other's error.
    has_layers = len(places) > 1 and any("#" in text for text in texts)
    before = Place(-1, "")
    for at, place in enumerate(places):
        begins_chain = place.chain is not None and place.chain != before.chain
        is_placed = has_layers and not begins_chain
        doubted = tensors[places[at - place.doubt].index].name if place.doubt or not is_placed else None
        yield _op(tensors[place.index])._replace(is_placed=is_placed, may_precede=doubted)
        before = place


def _op(tensor: _Loose) -> Op:
    role = Role.GRADIENT if tensor.content is Content.WEIGHT_GRADIENT else Role.OUTPUT
    phase = Phase.BACKWARD if tensor.content in (Content.GRADIENT, Content.WEIGHT_GRADIENT) else None
    return Op(
        tensor.name,
        tensor.name,
        [tensor.entry.as_tensor(tensor.name, "", role)],
        phase=phase,
        round_off=tensor.entry.round_off,
    )
