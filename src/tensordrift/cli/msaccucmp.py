"""`tensordrift msaccucmp`."""

import argparse
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from tensordrift import startup
from tensordrift.cli.compare import comparison
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present, present_conversion
from tensordrift.compat.msaccucmp.flags import ABOUT, parser
from tensordrift.errors import InputError
from tensordrift.paths import absolute, existing, make_folder
from tensordrift.reports.console import printable, show
from tensordrift.vocabulary import Status

app = App(name="msaccucmp", help=ABOUT, help_flags=[], version_flags=[])


@app.default
def msaccucmp(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> Exit:
    if not (flags := parser().flags(arguments)):
        return Exit.PASS
    startup.spare_pandas()
    command = {"compare": _compare, "convert": _convert, "overflow": _overflow}[flags.command]
    return command(flags, Path(absolute(flags.out)))


def _compare(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.compat.msaccucmp.comparing import write_results
    from tensordrift.compat.msaccucmp.requesting import request_for

    request, columns = request_for(flags)
    make_folder(out)
    with comparison(request, flags.direct) as summary:
        write_results(flags, request, columns, summary, out)
        if not flags.mapping:
            return present(summary, flags.json)
    show(f"Wrote the mapping to {out}")
    lacking = summary.counts.keys() & {Status.UNREADABLE, Status.ONLY_GOLDEN}
    return Exit.FAIL if summary.first_fault else Exit.INCOMPLETE if lacking else Exit.PASS


def _convert(flags: argparse.Namespace, out: Path) -> Exit:
    from dataclasses import replace

    from tensordrift.compat.msaccucmp.converting import Recipe, convert, dump_files
    from tensordrift.compat.msaccucmp.requesting import custom_scripts

    files, notes = dump_files(flags.dump_file)
    slots = [f"{role}.{index}" for role in ("input", "output") if (index := vars(flags)[f"{role}_tensor"]) is not None]
    if (flags.shape or slots) and (len(files) > 1 or not flags.format):
        raise InputError("-s, -i and -o are for one tensor. Give -f, and one file as -d.")
    scripts = [str(path) for path in custom_scripts(flags, "format_convert/convert_*_to_*.py")]
    recipe = Recipe(flags.type, flags.format, flags.shape, next(iter(slots), None), scripts)
    return present_conversion(replace(convert(files, out, recipe, flags.config), notes=notes), flags.json)


def _overflow(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.compat.msaccucmp.converting import Recipe, convert
    from tensordrift.compat.msaccucmp.overflows import earliest_overflows

    found = earliest_overflows(existing(flags.dump_path, "dump", "a folder"), flags.top_n)
    make_folder(out)
    if found.files:
        convert(found.files, out, Recipe("npy", None, None, None, ()), flags.config)
    report = "".join(f"{printable(line)}\n" for line in found.lines)
    (out / f"overflow_summary_{datetime.now():%Y%m%d%H%M%S}.txt").write_text(report, "utf-8")
    print(report, end="")
    return Exit.FAIL if found.overflowed else Exit.INCOMPLETE if found.damaged else Exit.PASS
