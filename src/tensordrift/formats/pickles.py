"""The one unpickler. Nothing that a file names is imported or called.

A global that the caller lists becomes the caller's stand-in; any other becomes an `Inert` class.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Self

from tensordrift.errors import UnreadableError

StandIns = Mapping[str, object]  # by "module.name"

MAX_VALUES = 5_000_000  # a pickle can refer to one container many times, or to itself
MAX_DEPTH = 100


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
    root: Any, path: str, *, into_inert: bool = False, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """The values inside nested dicts, lists and tuples, each with its keys joined by dots.

    A container for which `is_leaf` holds is not opened.
    """
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    opened: set[int] = set()
    for _ in range(MAX_VALUES):
        if not pending:
            return
        keys, value = pending.pop()
        if len(keys) > MAX_DEPTH:
            break
        if isinstance(value, dict | list | tuple) and not (is_leaf and is_leaf(value)):
            children = list(value.items() if isinstance(value, dict) else enumerate(value))
            pending.extend(((*keys, _key(key)), child) for key, child in reversed(children))
            continue
        yield ".".join(keys), value
        if into_inert and isinstance(value, Inert) and id(value) not in opened:
            opened.add(id(value))
            pending.append((keys, list(vars(value).values())))
    raise UnreadableError(f"{path}: it holds over {MAX_VALUES:,} values or {MAX_DEPTH} levels, or refers to itself")


def _key(key: Any) -> str:
    return key.origin if isinstance(key, Inert) else str(key)
