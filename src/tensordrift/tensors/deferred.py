"""A view of a file that is not opened until its values are needed, so that planning touches only metadata."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tensordrift.errors import UnreadableError
from tensordrift.tensors.boxes import Box, squeezed
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View

SMALL_BYTES = 64 << 10  # opening may read all of such a tensor, so it is not kept open


@dataclass(frozen=True)
class Deferred(View):
    """A file that metadata describes. Its own header is first read with its values, and must agree on the shape."""

    path: str
    open: Callable[[str], View]

    def read(self, box: Box) -> Array:
        return (self.opened if self.nbytes > SMALL_BYTES else self._opened()).read(box)

    @cached_property
    def opened(self) -> View:
        return self._opened()

    def _opened(self) -> View:
        view = self.open(self.path)
        if view.shape == self.shape:
            return view
        if squeezed(view.shape) != squeezed(self.shape):
            raise UnreadableError(
                f"{self.path}: holds shape {list(view.shape)}, but the dump lists it as {list(self.shape)}. "
                "It may be left from another run: dump into an empty folder."
            )
        return reshape(view, self.shape)

    def paths(self) -> Iterator[str]:
        yield self.path
