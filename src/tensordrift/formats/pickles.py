"""The one unpickler. Nothing that a file names is imported or called.

A global that the caller lists becomes the caller's stand-in; any other becomes an `Inert` class.
"""

import pickle
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Self

from tensordrift.errors import UnreadableError
from tensordrift.formats.pickle_opcodes import has_sane_memo

StandIns = Mapping[str, object]  # by "module.name"

MAX_VALUES = 5_000_000
MAX_REPEATED = 500_000  # a pickle can refer to one container many times, or to itself
MAX_DEPTH = 100
MAX_NAME_CHARACTERS = 1 << 29  # of all its values together

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxtuple, _SHORT.maxstring = 3, 16, 1000


class Inert:
    """An object of a class that we do not know. It keeps what it was given, and does nothing."""

    origin: ClassVar[str] = ""
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.items = arguments, keywords or None, []
        return self

    def __call__(self, *arguments: Any) -> Self:
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def append(self, value: Any) -> None:
        self.items.append((len(self.items), value))


class Sealed:
    """Base of stand-ins' results. A pickle may not rewrite their fields."""

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("it sets state on an object that has none")


@dataclass(frozen=True)
class Refused(Sealed):
    """Stands where a tensor could not be rebuilt, so that the tensors beside it still can."""

    reason: str


class Attributes(dict[Any, Any]):
    """A dict that accepts, and drops, the attributes that torch hangs on a state dict."""

    def __setstate__(self, state: Any) -> None:
        pass


def encode(text: str, encoding: str) -> bytes:
    """How protocol 2 spells bytes. The encoding's name is not looked up."""
    if encoding != "latin1":
        raise pickle.UnpicklingError(f"it asks for the encoding {encoding!r}")
    return text.encode("latin1")


_PLAIN: StandIns = {
    "collections.OrderedDict": Attributes,
    "collections.defaultdict": lambda _factory=None: Attributes(),
    "_codecs.encode": encode,
    "builtins.bytes": lambda: b"",
    "builtins.tuple": tuple,
    "builtins.list": list,
    "builtins.set": list,
}


class _Unpickler(pickle.Unpickler):
    stand_ins: StandIns

    def find_class(self, module: str, name: str) -> Any:
        origin = f"{'builtins' if module == '__builtin__' else module}.{name}"
        known = self.stand_ins.get(origin) or _PLAIN.get(origin)
        if known is None:
            return type("Inert", (Inert,), {"origin": origin})
        # A new wrapper each time: a pickle can set attributes on what it gets, and must not reach the shared function.
        return (lambda *arguments: known(*arguments)) if callable(known) else known


def unpickle(file: IO[bytes], path: str, stand_ins: StandIns, persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in a file. `persistent` resolves persistent ids."""
    if not has_sane_memo(file):
        raise UnreadableError(
            f"{path}: its pickle numbers its objects past the limit of 16 million. Save fewer, or copy it again."
        )
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.stand_ins = stand_ins
    if persistent:
        unpickler.persistent_load = persistent  # type: ignore[method-assign]
    try:
        return unpickler.load()
    except (OSError, UnreadableError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        cause = "cut short" if isinstance(error, EOFError) or "truncated" in str(error) else f"damaged ({error!s:.120})"
        raise UnreadableError(f"{path}: its pickle is {cause}") from error


def leaves(
    root: Any,
    path: str,
    *,
    into_inert: bool = False,
    is_leaf: Callable[[Any], bool] | None = None,
    unbox: Callable[[Any], Any] | None = None,
) -> Iterator[tuple[str, Any]]:
    """The values inside nested dicts, lists and tuples, each with its keys joined by dots.

    A container for which `is_leaf` holds is not opened. `unbox` gives what stands in the place of a value.
    """
    pending: list[tuple[str, int, Any]] = [("", 0, root)]  # a name has a dot before each key
    opened: dict[int, Any] = {}  # by id; it keeps them alive, so that no id is used twice
    values = repeated = characters = 0
    while pending:
        name, depth, value = pending.pop()
        value = unbox(value) if unbox else value
        if isinstance(value, dict | list | tuple) and not (is_leaf and is_leaf(value)):
            keys = list(map(_key, value if isinstance(value, dict) else range(min(len(value), MAX_VALUES + 1))))
            values += len(keys)
            repeated += len(keys) * (id(value) in opened)
            characters += len(keys) * len(name) + sum(map(len, keys))
            if values > MAX_VALUES or repeated > MAX_REPEATED or depth > MAX_DEPTH or characters > MAX_NAME_CHARACTERS:
                raise _too_large(path, values, repeated, depth)
            opened[id(value)] = value
            children = zip(keys, value.values() if isinstance(value, dict) else value, strict=True)
            pending += reversed([(f"{name}.{key}", depth + 1, child) for key, child in children])
            continue
        yield name[1:], value
        if into_inert and isinstance(value, Inert) and id(value) not in opened:
            opened[id(value)] = value
            pending += [(name, depth + 1, part) for part in vars(value).values() if part is not None]


def _too_large(path: str, values: int, repeated: int, depth: int) -> UnreadableError:
    causes = {
        f"it holds over {MAX_VALUES:,} values": values > MAX_VALUES,
        f"it repeats over {MAX_REPEATED:,} values, or refers to itself": repeated > MAX_REPEATED,
        f"it has over {MAX_DEPTH} levels, or refers to itself": depth > MAX_DEPTH,
    }
    cause = next(filter(causes.get, causes), f"its names have over {MAX_NAME_CHARACTERS >> 20} MB")
    return UnreadableError(f"{path}: {cause}. Save tensors, not lists of numbers, and fewer in a file.")


def _key(key: Any) -> str:
    if isinstance(key, Inert):
        return key.origin
    # Spelled out in full, tuples that share their parts would have no end.
    return _SHORT.repr(key) if isinstance(key, tuple | frozenset) else str(key)
