"""Commands with the older tools' flags. Those have one dash before a word, which only argparse reads."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from tensordrift import startup
from tensordrift.cli.exits import Exit
from tensordrift.errors import InputError
from tensordrift.paths import absolute

Command = Callable[[argparse.Namespace, Path], Exit]  # of the flags, and the folder to write to


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def dispatch(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> Exit:
    """Each subcommand of the parser sets `command` and `out`."""
    try:
        flags = parser.parse_args(arguments)
    except SystemExit:  # after --help
        return Exit.PASS
    startup.spare_pandas()
    command: Command = flags.command
    return command(flags, Path(absolute(flags.out)))
