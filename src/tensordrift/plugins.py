"""Plug-ins: scripts that the user names on the command line. Nothing else makes us run a file.

They are named and written as msaccucmp's are, so those work as they stand.
"""

import os
import re
import runpy
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from tensordrift.errors import InputError
from tensordrift.stamps import Stamp

_METRIC = re.compile(r"alg_(\w+)\.py")
_LAYOUT = re.compile(r"convert_(\w+?)_to_(\w+)\.py")


class Plugins(NamedTuple):
    metrics: dict[str, str]  # a name -> its script
    layouts: dict[tuple[str, str], str]  # from and to -> its script

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Plugins":
        """Return the plug-ins by kind. Each is loaded, so that a broken one ends the run before it begins."""
        plugins = cls({}, {})
        for path in paths:
            if found := _METRIC.fullmatch(os.path.basename(path)):
                plugins.metrics[found[1]] = path
            elif found := _LAYOUT.fullmatch(os.path.basename(path)):
                plugins.layouts[found[1], found[2]] = path
            else:
                raise InputError(f"The plug-in {path} must be named alg_<Name>.py or convert_<FROM>_to_<TO>.py.")
            function_in(path)
        return plugins


def function_in(path: str) -> Callable[..., Any]:
    return _load(path, Stamp.of(path))


@lru_cache(maxsize=64)
def _load(path: str, _stamp: Stamp) -> Callable[..., Any]:
    name = "compare" if _METRIC.fullmatch(os.path.basename(path)) else "convert"
    try:
        function: Callable[..., Any] | None = runpy.run_path(path).get(name)
    except (Exception, SystemExit) as error:
        raise InputError(f"The plug-in {path} cannot be loaded: {error!r}") from error
    if not callable(function):
        raise InputError(f"The plug-in {path} has no function named {name}. Define one.")
    return function
