"""Arrow columns against Python and NumPy values.

Arrow's own shortcuts for these (untyped scalars, `to_numpy`) import pandas, which costs a run a third of a second.
"""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column: TypeAlias = pa.Array | pa.ChunkedArray


def text(word: str | None) -> pa.Scalar:
    return pa.scalar(word, pa.string())


def among(column: Column, *words: str) -> Column:
    """Whether each item is one of the words; false for NULL."""
    return pc.is_in(column, pa.array(words, pa.string()))


def numbers(column: Column, null: float = np.nan) -> NDArray[np.float64]:
    return _to_numpy(pc.fill_null(column.cast(pa.float64(), safe=False), null))


def flags(column: Column) -> NDArray[np.bool_]:
    """False for NULL."""
    return _to_numpy(pc.fill_null(column, False).cast(pa.uint8())).astype(bool)


def codes(column: Column) -> tuple[NDArray[np.int32], list[Any]]:
    """Each item as an index into the list of distinct values, NULL among them."""
    encoded = _whole(column).dictionary_encode(null_encoding="encode")
    return _to_numpy(encoded.indices), encoded.dictionary.to_pylist()


def _to_numpy(column: Column) -> NDArray[Any]:
    array = _whole(column)
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def _whole(column: Column) -> pa.Array:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
