"""One call of an op, as a formula sees it. Whatever a formula asks for and the call lacks raises ValueError."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tensordrift.tensors import dtypes
from tensordrift.tensors.views import View


class Call(NamedTuple):
    """A call, with one of its results: an output, or the gradient of an operand."""

    type: str
    arguments: Mapping[str, Any]  # views and plain values, by position ("0") or by name. Parameters are among them
    result: View
    output: int = 0  # the position of the result, among those of its pass
    arriving: View | None = None  # in the backward pass, the gradient of the first output
    operand: str | None = None  # whose gradient the result is, where the dump says so
    attributes: Mapping[str, Any] = {}  # a module's
    is_reused: bool = False  # the result is the gradient of a parameter that other calls use too

    @property
    def is_api(self) -> bool:
        """Whether the call is a function's, whose arguments are all recorded. One that is not there has its default."""
        return "." in self.type

    @property
    def tensors(self) -> dict[str, View]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, View)}

    def named(self, signature: Sequence[str]) -> Self:
        """Return the call with its positional arguments under their names."""
        return self.renamed({str(position): name for position, name in enumerate(signature)})

    def renamed(self, names: Mapping[str, str]) -> Self:
        arguments = {names.get(key, key): value for key, value in self.arguments.items()}
        return self._replace(arguments=arguments, operand=names.get(self.operand or "", self.operand))

    def with_views(self, change: Callable[[View], View]) -> Self:
        """Return the call with its operands, and the gradient that arrives, changed."""
        changed = {name: change(each) if isinstance(each, View) else each for name, each in self.arguments.items()}
        return self._replace(arguments=changed, arriving=self.arriving and change(self.arriving))

    def has(self, name: str) -> bool:
        return name in self.arguments or name in self.attributes

    def get(self, name: str, default: Any = None) -> Any:
        """Return an argument, or else an attribute; the default if it is None or not there."""
        value = self.arguments.get(name, self.attributes.get(name))
        return default if value is None else value

    def setting(self, name: str, default: Any = None) -> Any:
        """Return a plain value. The default is an API's: of a module, the dump must have recorded it."""
        require(self.is_api or self.has(name))
        require(not isinstance(value := self.get(name, default), View))
        return value

    def number(self, name: str, default: float | None = None) -> float:
        require(isinstance(value := self.setting(name, default), int | float))
        return float(value)

    def integers(self, name: str, count: int, default: int | tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Return a setting that has a whole number for each of `count` axes, or one for all."""
        value = self.setting(name, default)
        listed = tuple(value) if isinstance(value, tuple | list) else (value,)
        require(len(listed) in (1, count) and all(isinstance(item, int) for item in listed))
        return listed * (count // len(listed))

    def tensor(self, name: str) -> View:
        if not isinstance(view := self.arguments.get(name), View):
            raise ValueError(f"the call has no tensor {name}")
        return view

    def optional(self, name: str) -> View | None:
        return None if self.arguments.get(name) is None else self.tensor(name)

    def real(self, name: str) -> View:
        """Return an operand that holds floats."""
        require(not dtypes.is_discrete((view := self.tensor(name)).dtype))
        return view


def require(condition: object) -> None:
    """Raise ValueError, which says that a formula does not fit a call, unless the condition holds."""
    if not condition:
        raise ValueError("the formula does not fit the call")
