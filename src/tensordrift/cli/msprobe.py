"""`tensordrift msprobe`."""

import argparse
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from tensordrift.cli.compare import comparison
from tensordrift.cli.exits import Exit
from tensordrift.cli.msaccucmp import msaccucmp
from tensordrift.cli.older_flags import Command, Parser, dispatch
from tensordrift.cli.presenting import present, warn_idle
from tensordrift.errors import InputError
from tensordrift.files import read_json
from tensordrift.paths import existing, make_folder
from tensordrift.reports.console import counted, show

_ABOUT = "Take msprobe's flags and write its files, with our verdicts: compare or merge_result."
_RULE_FLAGS = {"fusion_rule_file": "-f", "quant_fusion_rule_file": "-q", "close_fusion_rule_file": "-cf"}

app = App(name="msprobe", help=_ABOUT, help_flags=[], version_flags=[])


@app.default
def msprobe(*arguments: Annotated[str, Parameter(allow_leading_hyphen=True)]) -> Exit:
    return dispatch(parser(), arguments)


def _compare(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.formats.discovery import discover
    from tensordrift.pairing.parts import pair_parts
    from tensordrift.pipeline.request import Request
    from tensordrift.reports.msprobe.comparing import write_results
    from tensordrift.vocabulary import Side

    paths = _paths(flags)
    if flags.mode == "offline_data" or any(vars(flags)[name] for name in _RULE_FLAGS):
        return _compare_offline(flags, *paths, out)
    mappings = [
        path for path in (flags.layer_mapping, flags.cell_mapping, flags.api_mapping, flags.data_mapping) if path
    ]
    request = Request.of(
        *paths, store=flags.store, mapping=mappings, config=flags.config, steps=flags.step, ranks=flags.rank
    )
    target, golden = (discover(getattr(request, side), side, request.settings) for side in Side)
    for dump in (target, golden):
        if dump.format != "msprobe":
            raise InputError(
                f"{dump.path} is no dump.json of msprobe's. Give -m offline_data, or use `tensordrift compare`."
            )
    units = pair_parts(target, golden, request.steps, request.ranks)
    make_folder(out)
    with comparison(request, flags.direct) as summary:
        written = write_results(
            summary, units, out, ".json" if flags.diff_analyze else ".xlsx" if flags.xlsx else ".csv"
        )
        code = present(summary, flags.json)
    if not flags.json:
        show(f"Wrote {counted(len(written), 'file')} to {out}")
    return code


def _paths(flags: argparse.Namespace) -> tuple[str, str]:
    """Releases before 26 take them from a JSON file."""
    if flags.target_path and flags.golden_path:
        return flags.target_path, flags.golden_path
    if not flags.input_path:
        raise InputError("Give the target with -tp, and the golden with -gp.")
    match read_json(flags.input_path):
        case {"npu_path": str(target), "bench_path": str(golden)}:
            return target, golden
    raise InputError(f"{flags.input_path}: expected an object with the paths npu_path and bench_path.")


def _compare_offline(flags: argparse.Namespace, target: str, golden: str, out: Path) -> Exit:
    """For the dumps of a compiled graph, msprobe itself hands over to msaccucmp."""
    passed = {**_RULE_FLAGS, "config": "--config", "store": "--store"}
    valued = [f"{flag}={value}" for name, flag in passed.items() if (value := vars(flags)[name])]
    switches = [f"--{name}" for name in ("direct", "json") if vars(flags)[name]]
    return msaccucmp("compare", f"-m={target}", f"-g={golden}", f"-out={out}", *valued, *switches)


def _merge_result(flags: argparse.Namespace, out: Path) -> Exit:
    from tensordrift.pipeline.ranks.hosts import StoredRun
    from tensordrift.pipeline.ranks.importing import import_results
    from tensordrift.pipeline.ranks.selection import read_merge_file
    from tensordrift.reports.msprobe.merging import write_merged
    from tensordrift.reports.stored import brief_summary
    from tensordrift.reports.terminal import print_briefly
    from tensordrift.settings import load_settings
    from tensordrift.store import folders, parquet

    chosen, store = read_merge_file(flags.config_path), folders.locate(flags.store)
    results = existing(flags.input_dir, "folder of -i", "the folder that `msprobe compare` wrote to")
    make_folder(out)
    run = StoredRun(store, import_results(results, store, load_settings()))
    rows = parquet.read(*run, "msprobe_rows")
    warn_idle(chosen.idle(rows["name"].unique().to_pylist()))
    written = write_merged(rows, chosen.selects, chosen.compare_index, out)
    return present(brief_summary(*run), flags.json, lambda summary: print_briefly(summary, written))


def parser() -> argparse.ArgumentParser:
    top = Parser(prog="tensordrift msprobe", description=_ABOUT, allow_abbrev=False)
    top.add_argument("-f", "--framework", choices=["pytorch", "mindspore"], help="has no effect")
    commands = top.add_subparsers(required=True, metavar="compare | merge_result")

    def command(function: Command, about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(function.__name__.lstrip("_"), help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=function)
        outputs = "--output_path", "--output_dir"
        sub.add_argument("-o", *outputs, dest="out", default="output", help="the folder to write to; default: ./output")
        sub.add_argument("--store", help="the result store")
        sub.add_argument("--direct", action="store_true", help="compare without Prefect, as merge_result always runs")
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    add = command(_compare, "Compare two dumps into a file a rank.").add_argument
    add("-tp", "--target_path", help="a dump.json, a step's folder or a dump's root")
    add("-gp", "--golden_path", help="the same of the golden")
    add("-i", "--input_path", help="in place of these, a JSON file with npu_path and bench_path")
    add("-m", "--mode", choices=["auto", "offline_data"], default="auto", help="offline_data: a compiled graph's dumps")
    add("--step", type=int, nargs="+", help="only these steps")
    add("--rank", type=int, nargs="+", help="only these ranks")
    add("--xlsx", action="store_true", help="write xlsx, not csv")
    add("-da", "--diff_analyze", action="store_true", help="write the first fault as JSON, and no table")
    add("-dm", "--data_mapping", help="a YAML file of row names")
    for short, what in (("-cm", "cell"), ("-am", "api"), ("-lm", "layer")):
        add(short, f"--{what}_mapping", nargs="?", help=f"a YAML file of {what} names")
    add("-fm", "--fuzzy_match", "-f", action="store_true", help="has no effect: calls are always aligned")
    add("-s", "--stack_mode", "-c", "--compare_only", "-hl", "--highlight", action="store_true", help="have no effect")
    for short, name in zip(("-fr", "-qfr", "-cfr"), _RULE_FLAGS, strict=True):
        add(short, f"--{name}", help="for offline_data, as msaccucmp takes it")
    add("--config", help="a YAML file of tensordrift's settings")
    add = command(_merge_result, "Put the results of a step's ranks side by side in one workbook.").add_argument
    add("-i", "--input_dir", required=True, help="the folder of results, xlsx or csv")
    add("-config", "--config-path", "--config", required=True, help="a YAML file with api and compare_index")
    return top
