"""The flags of msprobe."""

import argparse

from tensordrift.compat.flags import Parser

ABOUT = "Take msprobe's flags and write its files, with our verdicts: compare or merge_result."
RULE_FLAGS = {"fusion_rule_file": "-f", "quant_fusion_rule_file": "-q", "close_fusion_rule_file": "-cf"}


def parser() -> Parser:
    top = Parser(prog="tensordrift msprobe", description=ABOUT, allow_abbrev=False)
    top.add_argument("-f", "--framework", choices=["pytorch", "mindspore"], help="has no effect")
    commands = top.add_subparsers(required=True, metavar="compare | merge_result")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=name)
        outputs = "--output_path", "--output_dir"
        sub.add_argument("-o", *outputs, dest="out", default="output", help="the folder to write to; default: ./output")
        sub.add_argument("--store", help="the result store")
        sub.add_argument("--direct", action="store_true", help="compare without Prefect, as merge_result always runs")
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    add = command("compare", "Compare two dumps into a file a rank.").add_argument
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
    for short, name in zip(("-fr", "-qfr", "-cfr"), RULE_FLAGS, strict=True):
        add(short, f"--{name}", help="for offline_data, as msaccucmp takes it")
    add("--config", help="a YAML file of tensordrift's settings")
    add = command("merge_result", "Put the results of a step's ranks side by side in one workbook.").add_argument
    add("-i", "--input_dir", required=True, help="the folder of results, xlsx or csv")
    add("-config", "--config-path", "--config", required=True, help="a YAML file with api and compare_index")
    return top
