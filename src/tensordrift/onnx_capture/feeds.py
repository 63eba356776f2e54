"""The user's inputs, held against what the model declares."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper

from tensordrift.errors import InputError
from tensordrift.onnx_capture.graph import Graph
from tensordrift.tensors.views import Array


def read_feeds(path: Path, graph: Graph) -> tuple[dict[str, Array], list[str]]:
    """Return the arrays that the model takes, in its order and its dtypes; and notes on what was changed."""
    arrays, declared = _arrays(path), {each.name: each for each in graph.model.graph.input}
    needed = [name for name, each in declared.items() if name not in graph.weights and not _is_optional(each)]
    if missing := [name for name in needed if name not in arrays]:
        raise InputError(
            f"{path} lacks {', '.join(missing)}, which the model takes. It holds {', '.join(arrays) or 'nothing'}. "
            f"Save each input under its name: numpy.savez(file, **{{{needed[0]!r}: array, ...}})."
        )
    notes = [f"the model takes no input {name}, so that was left out" for name in arrays if name not in declared]
    feeds = {name: _fitted(path, arrays[name], each) for name, each in declared.items() if name in arrays}
    converted = (name for name, array in feeds.items() if array.dtype.name != arrays[name].dtype.name)
    notes += [f"the input {name} was converted from {arrays[name].dtype} to {feeds[name].dtype}" for name in converted]
    return feeds, notes


def _is_optional(declared: ValueInfoProto) -> bool:
    return declared.type.HasField("optional_type")


def _arrays(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise InputError(f"The inputs {path} are not a file. Write them with numpy.savez(file, name=array, ...).")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as held:
            return {name: np.asarray(array) for name, array in held.items()}
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        cause = "holds pickled objects, which are never loaded" if "pickle" in str(error) else "is no whole .npz file"
        raise InputError(f"{path} {cause}. Write plain arrays with numpy.savez(file, name=array, ...).") from error


def _fitted(path: Path, array: Array, declared: ValueInfoProto) -> Array:
    kind = declared.type.optional_type.elem_type if _is_optional(declared) else declared.type
    if not kind.HasField("tensor_type"):
        raise InputError(f"The model's input {declared.name} is a sequence or a map. Export it to take tensors.")
    sizes = [size.dim_value if size.dim_value > 0 else size.dim_param or "?" for size in kind.tensor_type.shape.dim]
    fits = len(sizes) == array.ndim and all(
        isinstance(a, str) or a == b for a, b in zip(sizes, array.shape, strict=True)
    )
    if kind.tensor_type.HasField("shape") and not fits:
        raise InputError(f"{path}: {declared.name} has the shape {list(array.shape)}, and the model takes {sizes}.")
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type))
    if (dtype.kind == "O") == (array.dtype.kind in "SU") and array.dtype.kind in "SUbiuf":
        with np.errstate(all="ignore"):
            fitted = array.astype(str if dtype.kind == "O" else dtype, order="C")
        # Floats may be rounded, as a narrower model's are. Anything else must keep its values.
        is_rounded = array.dtype.kind == "f" and "float" in dtype.name and (np.isinf(fitted) == np.isinf(array)).all()
        if is_rounded or dtype.kind == "O" or np.array_equal(fitted, array):
            return fitted
    wanted = "text" if dtype.kind == "O" else dtype
    raise InputError(
        f"{path}: {declared.name} holds {array.dtype} that does not fit into {wanted}, which the model takes."
    )
