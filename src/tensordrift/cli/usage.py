"""Parsing a command line, and saying what is wrong with one."""

from collections.abc import Callable, Sequence
from inspect import BoundArguments
from itertools import pairwise
from typing import Any

from cyclopts import App, CycloptsError
from cyclopts.exceptions import MissingArgumentError, UnusedCliTokensError

from tensordrift.errors import InputError

_GREEDY = ("--step", "--rank", "--op", "--metric")  # each takes all the words after it


def parse(app: App, arguments: Sequence[str]) -> tuple[Callable[..., Any], BoundArguments]:
    joined = [(word[:-1], "") for word in arguments if word.endswith("=") and word.count("=") == 1]
    for flag, value in (*pairwise(arguments), *joined):
        if flag.startswith("--") and "=" not in flag and not value:  # as a path, it would mean the current folder
            raise InputError(f"{flag} is empty, as after a variable that is not set. Give it a value.")
    try:
        function, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        command = " ".join(["tensordrift", *app.parse_commands(arguments)[0]])
        raise InputError(f"{_cause(error, arguments)} See `{command} --help`.") from error
    return function, bound


def _cause(error: CycloptsError, arguments: Sequence[str]) -> str:
    if isinstance(error, UnusedCliTokensError) and error.unused_tokens:
        return f"{error.unused_tokens[0]!r} is one argument too many. Put quotes around one that has spaces."
    if isinstance(error, MissingArgumentError) and error.argument and not error.argument.name.startswith("-"):
        hints = [f"If it follows {word}, put it first." for word in arguments if word in _GREEDY]
        return " ".join([f"{error.argument.name} is missing.", *hints[:1]])
    return str(error)
