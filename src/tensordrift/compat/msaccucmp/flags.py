"""The flags of msaccucmp."""

import argparse
from collections.abc import Callable

from tensordrift.compat.flags import Parser

ABOUT = "Take msaccucmp's flags and write its files: compare, convert or overflow."


def _between(low: int, high: float = float("inf")) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not from {low} to {high}")
        return int(text)

    return number


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(_between(1), text.strip("()[]").split(",")))


def parser() -> Parser:
    top = Parser(prog="tensordrift msaccucmp", description=ABOUT)
    commands = top.add_subparsers(required=True, metavar="compare | convert | overflow")

    def command(name: str, about: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=name)
        sub.add_argument("-out", "--output", dest="out", default=".", help="the folder to write to")
        sub.add_argument("--config", help="a YAML file of tensordrift's settings")
        sub.add_argument("--store", help="the result store, for compare")
        sub.add_argument("--direct", action="store_true", help="compare without Prefect, as the others always run")
        if name != "overflow":
            sub.add_argument("--json", action="store_true", help="print one JSON object")
            sub.add_argument("-c", "--custom_script_path", help="a folder with algorithm/ and format_convert/")
            sub.add_argument("-v", "--version", choices=["1", "2"], help="has no effect")
            tensor = sub.add_mutually_exclusive_group()
            tensor.add_argument("-i", "--input_tensor", type=_between(0), help="only this input")
            tensor.add_argument("-o", "--output_tensor", type=_between(0), help="only this output")
        return sub

    _compare_flags(command("compare", "Compare two dumps into result_<time>.csv."))
    add = command("convert", "Write each tensor of a device's dump files as a file.").add_argument
    add("-d", "--dump_file", required=True, help="a file, a folder, or files separated by commas")
    add("-f", "--format", help="the layout to convert to; without it, tensors stay as they are stored")
    add("-s", "--shape", type=_shape, help="the logical shape, such as 1,3,224,224")
    add("-t", "--type", choices=["npy", "bin", "msnpy"], default="npy")
    add = command("overflow", "Report the earliest overflow records, with their ops.").add_argument
    add("-d", "--dump_path", required=True, help="the folder of the overflow dump")
    add("-n", "--topn", "--top_n", dest="top_n", type=_between(1, 5), default=1, help="how many, up to 5")
    return top


def _compare_flags(parser: argparse.ArgumentParser) -> None:
    add, add_choice = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("-m", "--my_dump_path", required=True, help="the target")
    add("-g", "--golden_dump_path", required=True, help="the golden")
    add("-f", "--fusion_rule_file", help="the compiled model's JSON, or a folder of them")
    add("-q", "--quant_fusion_rule_file", help="the quantisation rules")
    add("-cf", "--close_fusion_rule_file", help="the JSON of the model compiled without fusion")
    add("-alg", "--algorithm", default="all", help="the metrics: all, or numbers and names")
    add("-a", "--algorithm_options", default="", help='for custom metrics: "Name:key=value,key=value;..."')
    add("-max", "--max_cmp_size", type=_between(0), help="compare only so many elements of each tensor")
    add("-map", "--mapping", action="store_true", help="write only the pairing, as mapping_<time>.csv")
    add_choice("-r", "--range", help="op ids as start,end,step")
    add_choice("-s", "--select", help="op ids separated by commas")
    add_choice("-op", "--op_name", help="list one tensor of this op element by element")
    add("-n", "--topn", type=_between(1, 10_000), default=20, help="with -op: how many of the worst elements")
    add("-ml", "--max_line", type=_between(10_000, 1_000_000), default=1_000_000, help="with -op: rows a file")
    add("--ignore_single_op_result", action="store_true", help="with -op: list only the worst elements")
    add("-advisor", action="store_true", help="write advisor_summary.txt")
    add("-overflow_detection", action="store_true", help="add the OverFlow column")
    add("-ffts", action="store_true", help="has no effect: slices are always joined")
