"""The older tools' flags have one dash before a word, which only argparse reads."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from tensordrift.errors import InputError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def flags(self, arguments: Sequence[str]) -> argparse.Namespace | None:
        """Return the flags, with the subcommand as `command` and its folder as `out`; or None after --help."""
        try:
            return self.parse_args(arguments)
        except SystemExit:
            return None
