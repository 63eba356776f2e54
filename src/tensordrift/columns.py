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
    """Each item as an index into a list of distinct values, which has None for NULL."""
    coded = _whole(column.dictionary_encode())  # in this order, the text of a chunked column is never copied
    words = [*coded.dictionary.to_pylist(), *[None][: coded.null_count]]
    return _to_numpy(pc.fill_null(coded.indices, len(coded.dictionary))), words


def plain(column: Column) -> Column:
    """The values themselves, of a column that may hold codes into a dictionary."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _to_numpy(column: Column) -> NDArray[Any]:
    array = _whole(column)
    dtype = np.dtype(str(array.type))
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * dtype.itemsize)


def _whole(column: Column) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
