"""The bytes that a job is about to read, so that they can be requested ahead of it."""

from collections.abc import Iterable, Iterator, Mapping
from types import NoneType

from tensordrift.storage.records import Extent
from tensordrift.tensors import dtypes
from tensordrift.tensors.deferred import Deferred
from tensordrift.tensors.regions import FileRegion
from tensordrift.tensors.views import Stored

_HEADERS = 4096  # bytes around a tensor, in a file of its own


def extents(held: object) -> Iterator[Extent]:
    """Yield the runs of bytes behind the views that a job holds, at any depth. A miss costs only time."""
    if isinstance(held, Stored) and isinstance(held.region, FileRegion):
        reach = 1 + sum((size - 1) * stride for size, stride in zip(held.shape, held.strides, strict=True))
        yield held.region.path, held.region.start + held.offset, reach * dtypes.itemsize(held.dtype)
    elif isinstance(held, FileRegion):
        yield held.path, held.start, held.size
    elif isinstance(held, Deferred):
        inner = [each for each in getattr(held.open, "args", ()) if isinstance(each, FileRegion)]
        yield from extents(inner) if inner else [(held.path, 0, held.nbytes + _HEADERS)]
    else:
        for part in _parts(held):
            if not isinstance(part, (str, int, NoneType)):
                yield from extents(part)


def _parts(held: object) -> Iterable[object]:
    if isinstance(held, tuple | list):
        return held
    if isinstance(held, Mapping):
        return held.values()
    return [getattr(held, name) for name in getattr(held, "__dataclass_fields__", ())]
