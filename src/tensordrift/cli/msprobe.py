"""`tensordrift msprobe`."""

import argparse
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from tensordrift import startup, storage
from tensordrift.cli.compare import comparison
from tensordrift.cli.exits import Exit
from tensordrift.cli.msaccucmp import msaccucmp
from tensordrift.cli.presenting import present, warn_idle
from tensordrift.compat.msprobe.flags import ABOUT, RULE_FLAGS, parser
from tensordrift.paths import absolute, existing, make_folder
from tensordrift.reports.console import counted, show

app = App(name="msprobe", help=ABOUT, help_flags=[], version_flags=[])


@app.default
def msprobe(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> Exit:
    if not (flags := parser().flags(arguments)):
        return Exit.PASS
    startup.spare_pandas()
    command = {"compare": _compare, "merge_result": _merge_result}[flags.command]
    return command(flags, Path(absolute(flags.out)))


def _compare(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.compat.msprobe.comparing import write_results
    from tensordrift.compat.msprobe.requesting import dump_paths, rank_steps_of, request_for

    if flags.mode == "offline_data" or any(vars(flags)[name] for name in RULE_FLAGS):
        return _compare_offline(flags, *dump_paths(flags), out)
    request, suffix = request_for(flags), ".json" if flags.diff_analyze else ".xlsx" if flags.xlsx else ".csv"
    with storage.reading(request.dumps):
        rank_steps = rank_steps_of(request)
        make_folder(out)
        with comparison(request, flags.direct) as summary:
            written = write_results(summary, rank_steps, out, suffix)
            code = present(summary, flags.json)
    if not flags.json:
        show(f"Wrote {counted(len(written), 'file')} to {out}")
    return code


def _compare_offline(flags: argparse.Namespace, target: str, golden: str, out: Path) -> Exit:
    """Return the exit code of msaccucmp, to which msprobe itself hands the dumps of a compiled graph."""
    passed = {**RULE_FLAGS, "config": "--config", "store": "--store"}
    valued = [f"{flag}={value}" for name, flag in passed.items() if (value := vars(flags)[name])]
    switches = [f"--{name}" for name in ("direct", "json") if vars(flags)[name]]
    return msaccucmp("compare", f"-m={target}", f"-g={golden}", f"-out={out}", *valued, *switches)


def _merge_result(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.compat.msprobe.merging import write_merged
    from tensordrift.pipeline.merge.hosts import StoredRun
    from tensordrift.pipeline.merge.importing import import_results
    from tensordrift.pipeline.merge.selection import read_merge_file
    from tensordrift.reports.stored import brief_summary
    from tensordrift.reports.terminal import print_briefly
    from tensordrift.settings import load_settings
    from tensordrift.store import folders, parquet

    chosen, store = read_merge_file(absolute(flags.config_path)), folders.locate(flags.store)
    results = existing(flags.input_dir, "folder of -i", "the folder that `msprobe compare` wrote to")
    make_folder(out)
    run = StoredRun(store, import_results(results, store, load_settings()))
    rows = parquet.read(*run, "msprobe_rows")
    warn_idle(chosen.idle(rows["name"].unique().to_pylist()))
    written = write_merged(rows, chosen.selects, chosen.compare_index, out)
    return present(brief_summary(*run), flags.json, lambda summary: print_briefly(summary, written))
