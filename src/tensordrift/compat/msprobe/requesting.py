"""From the flags of `msprobe compare` to a request."""

import argparse

from tensordrift.errors import InputError
from tensordrift.files import read_json
from tensordrift.formats.discovery import discover
from tensordrift.pairing.parts import RankStep, pair_parts
from tensordrift.paths import absolute
from tensordrift.pipeline.request import Request
from tensordrift.vocabulary import Side


def request_for(flags: argparse.Namespace) -> Request:
    mappings = [
        path for path in (flags.layer_mapping, flags.cell_mapping, flags.api_mapping, flags.data_mapping) if path
    ]
    return Request.of(
        *dump_paths(flags), store=flags.store, mapping=mappings, config=flags.config, steps=flags.step, ranks=flags.rank
    )


def rank_steps_of(request: Request) -> list[RankStep]:
    """Return the rank-steps that will each get a file."""
    target, golden = (discover(getattr(request, side), side, request.settings) for side in Side)
    for dump in (target, golden):
        if dump.format != "msprobe":
            raise InputError(
                f"{dump.path} is no dump.json of msprobe's. Give -m offline_data, or use `tensordrift compare`."
            )
    return pair_parts(target, golden, request.steps, request.ranks)


def dump_paths(flags: argparse.Namespace) -> tuple[str, str]:
    """Return the target and the golden. Releases of msprobe before 26 take them from a JSON file."""
    if flags.target_path and flags.golden_path:
        return flags.target_path, flags.golden_path
    if not flags.input_path:
        raise InputError("Give the target with -tp, and the golden with -gp.")
    match read_json(absolute(flags.input_path)):
        case {"npu_path": str(target), "bench_path": str(golden)}:
            return target, golden
    raise InputError(f"{flags.input_path}: expected an object with the paths npu_path and bench_path.")
