"""What a pass was fed: token ids with their mask and positions, or else samples of any other kind."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensordrift.formats.records import Tensor
from tensordrift.pairing.samples.passes import Pass
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks, whole
from tensordrift.tensors.taken import held
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View

_IDS = ("input_ids", "ids", "tokens", "idx")
_POSITIONS = ("position_ids", "positions", "cache_position", "input_pos")
_STARTS = ("start_pos", "start", "offset")  # a plain number: the first token's position
_NO_SAMPLES = ("mask", "position", "label", "target", "cache", "len")
_MOST_TOKENS = 1 << 24
_MOST_SCORES = 1 << 27
_SIGNS = 48
_SKETCH = 64  # numbers


@dataclass(frozen=True, eq=False)
class Feed:
    """A pass's *slots* are its rows × columns, in row-major order. Each holds a token, a pad, or a whole sample."""

    rows: int
    columns: int
    ids: Array | None = None  # [rows, columns]
    is_flat: bool = False  # the tokens of several sequences, end to end
    mask: Array | None = None  # [rows, past + columns]: 0 for a pad, and else its sequence's number in the row
    positions: Array | None = None  # [rows, columns]
    lengths: tuple[int, ...] = ()  # of the sequences that are packed into it
    requests: tuple[object, ...] = ()  # a name for each of those
    sketches: Array | None = None  # [rows, some]: of samples that are no tokens

    def equals(self, other: "Feed") -> bool:
        """Return whether the two have the same samples in the same slots."""
        if (self.rows, self.columns) != (other.rows, other.columns):
            return False
        if self.sketches is not None and other.sketches is not None:
            return self.sketches.shape == other.sketches.shape and bool(is_near(self.sketches, other.sketches).all())
        return self.ids is not None and other.ids is not None and np.array_equal(self.ids, other.ids)


def is_near(ours: Array, theirs: Array) -> Array:
    """Return whether sketches are of one sample. One side may have been given it in 16 bits."""
    near: Array = np.linalg.norm(ours - theirs, axis=-1) <= 4 * dtypes.round_off("bfloat16") * np.linalg.norm(
        theirs, axis=-1
    )
    return near


def feed(one: Pass) -> Feed | None:
    """Return what the pass was fed, if the dump has its values."""
    views = {word: tensor.view for word, tensor in one.inputs.items() if tensor.view and math.prod(tensor.view.shape)}
    samples = [view for word, view in views.items() if view.shape and not any(part in word for part in _NO_SAMPLES)]
    ids = next((views[word] for word in _IDS if word in views), samples[0] if samples else None)
    if "inputs_embeds" in views and len(views["inputs_embeds"].shape) == 3 and not views.keys() & {*_IDS}:
        ids = held(_of_embeddings(views["inputs_embeds"]))
    if ids is None:
        return None
    is_tokens = "int" in ids.dtype and len(ids.shape) <= 2 and math.prod(ids.shape) <= _MOST_TOKENS
    if not is_tokens or "decoder_input_ids" in views:
        own = [view for view in samples if view.shape[0] == ids.shape[0] and "complex" not in view.dtype]
        return Feed(ids.shape[0], 1, sketches=np.concatenate(list(map(_sketch, own)), 1)) if own else None
    tokens = np.atleast_2d(ids.read_all()).astype(np.int64)
    rows, columns = tokens.shape
    masks = (_mask(each, rows, columns) for each in one.inputs.values() if "mask" in (each.slot or each.name))
    positions = next((views[word] for word in _POSITIONS if word in views), None)
    if not positions and len(ids.shape) == 1:
        positions = next((view for view in samples if view is not ids and _counts_packed(view, columns)), None)
    for start in (one.inputs[word] for word in _STARTS if word in one.inputs and not positions):
        positions = held(int(start.scalar) + np.arange(columns)) if start.scalar and start.scalar.isdecimal() else None
    return Feed(
        rows,
        columns,
        tokens,
        len(ids.shape) == 1,
        next((each for each in masks if each is not None), None),
        _positions(positions, rows, columns),
        _lengths(views, rows, columns),
        _requests(one.inputs.get("rids") or one.inputs.get("req_pool_indices")),
    )


def _of_embeddings(view: View) -> Array:
    """Return negative ids for embedded tokens, from the signs of their values, which rounding keeps."""
    signs = np.signbit(view.read((*whole(view.shape[:2]), slice(0, min(view.shape[2], _SIGNS)))).astype(np.float32))
    found: Array = -2 - signs @ (1 << np.arange(signs.shape[2]))
    return found


def _mask(tensor: Tensor, rows: int, columns: int) -> Array | None:
    """Return a mask that is 0 for pads, if the tensor gives one. It may be additive, and have a row for each query."""
    view = tensor.view
    if not view or view.shape[:1] != (rows,) or view.shape[-1] < columns or "complex" in view.dtype:
        return None
    if len(view.shape) == 4 and view.shape[1:3] == (1, columns) and math.prod(view.shape) <= _MOST_SCORES:
        values = view.read_all()[:, 0]
        seen = values == 0 if (values < 0).any() else values != 0
        sees_all = seen.all(2, keepdims=True)  # a pad's query may have been given every key
        is_real: Array = (seen & (~sees_all | sees_all.all(1, keepdims=True))).any(1) | seen[:, -1]
        # A static cache has slots past the last token.
        return is_real[:, : max(np.flatnonzero(is_real.any(0)).max(initial=0) + 1, columns)].astype(np.int64)
    if len(view.shape) != 2:
        return None
    mask: Array = view.read_all().astype(np.float64)
    if (mask < 0).any():
        return np.where(mask == 0, 1, 0)
    # Under another name, one with a row of zeros is 1 for pads.
    return mask.astype(np.int64) if mask.any(1).all() or "attention_mask" in tensor.name else None


def _positions(view: View | None, rows: int, columns: int) -> Array | None:
    if view is None or "int" not in view.dtype or view.shape not in ((columns,), (1, columns), (rows, columns)):
        return None
    return np.broadcast_to(view.read_all().astype(np.int64), (rows, columns))


def _counts_packed(view: View, columns: int) -> bool:
    """Return whether an input of no known name holds the positions of packed sequences: each counts up from 0."""
    if "int" not in view.dtype or view.shape != (columns,):
        return False
    numbers = view.read_all().astype(np.int64)
    rises, restarts = np.diff(numbers) == 1, numbers[1:] == 0
    return bool(numbers[0] == 0 and (rises | restarts).all() and restarts.any() and 2 * rises.sum() > columns)


def _lengths(views: dict[str, View], rows: int, columns: int) -> tuple[int, ...]:
    for word, view in views.items():
        if rows == 1 and "int" in view.dtype and len(view.shape) == 1 and "seq" in word and "len" in word:
            numbers = view.read_all().astype(np.int64)
            numbers = np.diff(numbers) if word.startswith("cu_") else numbers
            if numbers.sum() == columns and (numbers >= 0).all():
                return tuple(numbers[numbers > 0].tolist())
            if len(numbers) == columns:  # a server decodes one token of each, and gives their whole lengths
                return (1,) * columns
    return ()


def _requests(tensor: Tensor | None) -> tuple[Any, ...]:
    with suppress(ValueError, TypeError):
        if tensor and tensor.scalar:
            return tuple(map(str, json.loads(tensor.scalar)))
    return ()


def _sketch(view: View) -> Array:
    """Return a few sums of each sample's values with random signs, whose distances estimate those of the samples."""
    flat = reshape(view, (view.shape[0], -1))
    found = np.zeros((flat.shape[0], _SKETCH))
    for box, _ in Chunks.of(flat.shape):
        mixed = np.arange(box[1].start + 1, box[1].stop + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
        signs, buckets = np.where(mixed >> np.uint64(63), 1, -1), (mixed >> np.uint64(40)).astype(np.int64) % _SKETCH
        values = np.nan_to_num(flat.read(box).astype(np.float64), posinf=0, neginf=0)
        values = np.sin(values) if dtypes.is_discrete(view.dtype) else values  # neighbouring ids are not alike
        found[box[0]] += [np.bincount(buckets, signs * each, _SKETCH) for each in values]
    return found
