"""What every checkpoint reader yields."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tensordrift.formats.entries import Entry
from tensordrift.formats.records import Trace
from tensordrift.tensors.boxes import Shape
from tensordrift.tensors.views import View

LONE_KEY = "tensor"  # of a file that holds one tensor and no name
Value = View | bool | int | float | str | None


def disguises(stored: str | None, dtype: str | None) -> bool:
    """Whether Paddle writes `dtype`, which NumPy lacks, as `stored`."""
    return (stored, (dtype or "").partition("_")[0]) in (("uint16", "bfloat16"), ("int8", "float8"))


class Replica(NamedTuple):
    """A second copy of a part of a key, with the same part of the primary copy."""

    place: str  # in words
    primary: View
    copy: View | None
    damage: str | None = None


class Key(NamedTuple):
    """A global tensor. It has a view, or else damage; then its dtype and shape may be unknown."""

    dtype: str | None
    shape: Shape | None
    view: View | None
    damage: str | None = None
    degree: int = 1  # how many boxes it was saved in
    replicas: Sequence[Replica] = ()
    untyped: bool = False  # its writer stores a narrow float as this integer dtype too
    origin: str | None = None  # its name in its file, if it is paired under another

    @classmethod
    def of(cls, view: View) -> "Key":
        return cls(view.dtype, view.shape, view)

    @classmethod
    def damaged(cls, cause: str) -> "Key":
        return cls(None, None, None, cause)

    def with_view(self, view: View) -> "Key":
        """Return the key with other values. A quantised one keeps the name of its type while they are only moved."""
        dtype = self.dtype if self.view and self.view.dtype == view.dtype else view.dtype
        return self._replace(dtype=dtype, shape=view.shape, view=view)


@dataclass(frozen=True)
class Checkpoint(Trace):
    """A trace with keys in place of ops: the pairing makes those."""

    keys: Mapping[str, Key] = field(default_factory=dict)
    values: Mapping[str, Value] = field(default_factory=dict)  # what it keeps beside its keys
    source: str = ""  # the file that lists those
    folder: str = ""  # where a model's config.json would lie

    @classmethod
    def of(cls, keys: Mapping[str, Key], notes: Sequence[str] = ()) -> "Checkpoint":
        return cls((), ordered=False, notes=notes, keys=keys)

    def with_values(self, values: Mapping[str, Value], source: str) -> "Checkpoint":
        return replace(self, values=values, source=source)

    def with_untyped(self, dtype: str) -> "Checkpoint":
        marked = {name: key._replace(untyped=True) for name, key in self.keys.items() if key.dtype == dtype}
        return replace(self, keys={**self.keys, **marked})


def incomplete(path: str, name: str, error: ValueError) -> str:
    return f"{path}: {name!r} is incomplete: {error}. Check that every rank saved its own part."


def from_entries(path: str, entries: Iterable[Entry]) -> Checkpoint:
    """The tensors of one file. Other values are not keys."""
    keys: dict[str, Key] = {}
    foreign, values = [], dict[str, Value]()
    for entry in entries:
        name = entry.key or LONE_KEY
        if entry.skip:
            foreign.append(f"{name}: {entry.skip}")
        elif name in keys and (entry.view or entry.damage):
            keys[name] = Key.damaged(f"{path}: two tensors are named {name!r} once their nested names are joined")
        elif entry.view:
            keys[name] = Key.of(entry.view)
        elif entry.damage:
            keys[name] = Key.damaged(entry.damage)
        else:
            values[name] = entry.scalar
    more = f" (and {len(foreign) - 1:,} more)" if len(foreign) > 1 else ""
    notes = [f"{path}: left unread: {first}{more}." for first in foreign[:1]]
    return Checkpoint.of(keys, notes).with_values(values, path)
