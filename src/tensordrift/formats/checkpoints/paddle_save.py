"""Files written by paddle.save: one pickle of NumPy arrays, whose bytes are left where they lie."""

import pickle
from collections.abc import Iterator
from typing import Any

from tensordrift.errors import UnreadableError
from tensordrift.formats import numpy_pickles
from tensordrift.formats.checkpoints.keys import Checkpoint, from_entries
from tensordrift.formats.entries import Entry
from tensordrift.formats.numpy_pickles import PickledArray
from tensordrift.formats.pickle_blobs import unpickle_lazily
from tensordrift.formats.pickles import Inert, StandIns, leaves
from tensordrift.formats.torch_save import foreign_entry
from tensordrift.tensors.transforms import concatenate, reshape
from tensordrift.tensors.views import View, is_shape, refuse_oversized

_INTERNAL_NAMES = "StructuredToParameterName@@"
_CUT_ARRAYS = "UnpackBigParamInfor@@"  # protocols 2 and 3 cannot hold a large array in one piece


def read(path: str) -> Checkpoint:
    return from_entries(path, _entries(path)).with_untyped("int8")


def _entries(path: str) -> Iterator[Entry]:
    root = unpickle_lazily(path, _STAND_INS)
    if isinstance(root, dict):
        root.pop(_INTERNAL_NAMES, None)
        yield from _joined(root, path)
    for key, value in leaves(root, path, is_leaf=_is_named_tensor):
        try:
            if type(value) in (PickledArray, tuple):
                yield Entry(key, _view(value[1] if isinstance(value, tuple) else value, path))
            elif isinstance(value, Inert):
                yield foreign_entry(key, value, path)
        except UnreadableError as error:
            yield Entry(key, damage=str(error))


def _joined(root: dict[Any, Any], path: str) -> Iterator[Entry]:
    """The arrays that were cut into flat parts. The parts are taken out of `root`."""
    try:
        for key, cut in root.pop(_CUT_ARRAYS, {}).items():
            refuse_oversized(cut["OriginShape"], path)
            if not is_shape(cut["OriginShape"]):
                raise ValueError("a shape is not one")
            parts = [_view(root.pop(name), path) for name in cut["slices"]]
            yield Entry(str(key), reshape(concatenate(parts, 0), cut["OriginShape"]))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"{path}: its list of cut arrays is damaged ({error!s:.120})") from error


def _view(array: PickledArray, path: str) -> View:
    return array.view(path, uint16="bfloat16")


def _is_named_tensor(value: Any) -> bool:
    return type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is PickledArray


def _evaluated(expression: Any, names: Any = None) -> PickledArray:
    """Paddle spells a low-level tensor as eval("data", {"data": array}). Nothing else passes, and nothing is run."""
    match expression, names:
        case "data", {"data": PickledArray() as array}:
            return array
    raise pickle.UnpicklingError("it asks to evaluate code, which is refused")


_STAND_INS: StandIns = {**numpy_pickles.STAND_INS, "builtins.eval": _evaluated}
