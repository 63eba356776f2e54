"""Compare the tensor dumps of two runs of a model, and name the first op that went wrong.

Only the names in `__all__` are the Python interface. They load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tensordrift.errors import InputError

if TYPE_CHECKING:
    from tensordrift.api import Result, checkpoint, compare
    from tensordrift.asserting import assert_close
    from tensordrift.capturing import capture, record

__all__ = ["InputError", "Result", "assert_close", "capture", "checkpoint", "compare", "record"]

_HOMES = {"Result": "api", "checkpoint": "api", "compare": "api"}
_HOMES |= {"assert_close": "asserting", "capture": "capturing", "record": "capturing"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
