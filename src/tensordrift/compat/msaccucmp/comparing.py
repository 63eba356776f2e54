"""From a finished run to the files of msaccucmp's `compare`."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tensordrift import storage
from tensordrift.compat.msaccucmp.advice import advice
from tensordrift.compat.msaccucmp.lines import Line, Place, Row, mapping_lines, result_lines, stored_rows
from tensordrift.compat.msaccucmp.results import Columns, is_measured, mapping_table, result_table
from tensordrift.compat.msaccucmp.single_op import Detail, write_detail
from tensordrift.errors import InputError
from tensordrift.formats.ascend.names import file_key
from tensordrift.metrics import kernel
from tensordrift.metrics.derived import at_float16_limit
from tensordrift.pairing.traces import TensorPair
from tensordrift.pipeline.compare import find_rank_steps
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import open_run
from tensordrift.reports.sheets import write_csv
from tensordrift.reports.summary import Summary
from tensordrift.settings import load_settings
from tensordrift.tensors.layouts import ORDERS, reorder
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import View
from tensordrift.vocabulary import Status


def write_results(flags: Namespace, request: Request, columns: Columns, summary: Summary, out: Path) -> None:
    places, now = stored_rows(summary.store, summary.run_id), f"{datetime.now():%Y%m%d%H%M%S}"
    if not places and (
        storage.archive_of(request.target) or not storage.is_file(request.target)
    ):  # of two plain files, the summary says it all
        raise InputError("These are not an Ascend graph's dumps. `tensordrift compare` reports on any others.")
    if flags.op_name:
        if len(places) != 1:
            raise InputError("-op looks at one dump of an op. Give -m the folder of one device, model and step.")
        [rows] = places.values()
        _write_single_op(flags, request, rows, out)
        return
    if columns.overflow and not flags.mapping:
        _mark_overflows(request, places)
    for place, rows in places.items():
        prefix = _prefix(place) if len(places) > 1 or os.path.isdir(request.fusion_rules or "") else ""
        if flags.mapping:
            write_csv(out / f"{prefix}mapping_{now}.csv", mapping_table(list(mapping_lines(rows))))
            continue
        lines = list(result_lines(rows))
        write_csv(out / f"{prefix}result_{now}.csv", result_table(lines, columns))
        if flags.advisor and not columns.sequence:
            (out / f"{prefix}advisor_summary.txt").write_text(advice(lines), "utf-8")


def _prefix(place: Place) -> str:
    step, rank, model = place
    return f"{rank}_{file_key(model or 'model')}_{step}_"


def _write_single_op(flags: Namespace, request: Request, rows: list[Row], out: Path) -> None:
    slot = f"output:{flags.output_tensor or 0}" if flags.input_tensor is None else f"input:{flags.input_tensor}"
    named = [line for line in mapping_lines(rows) if file_key(line.row["op"]) == file_key(flags.op_name)]
    line = next((line for line in named if line.row["name"].endswith(f":{slot}")), None)
    if line is None or not is_measured(line):
        cause = line.row["reason"] if line else "the dump has no such tensor"
        raise InputError(f"{flags.op_name}:{slot} cannot be compared: {cause}.")
    detail = Detail(flags.topn, None if flags.ignore_single_op_result else flags.max_line)
    with _paired_again(request) as pairs:
        write_detail(out, line, *_views(pairs[line.row["step"], line.row["rank"], line.row["model"]], line), detail)


def _mark_overflows(request: Request, places: Mapping[Place, list[Row]]) -> None:
    """Of the float16 tensors that have no golden, and so were not measured."""
    unread = [(place, row) for place, rows in places.items() for row in rows if row["overflow"] is None]
    if unread := [(place, row) for place, row in unread if row["dtype"] == "float16" and not row["exclusion"]]:
        with _paired_again(request) as pairs:
            for place, row in unread:
                target, _ = pairs[place][row["seq"]]
                if target and target.view and row["status"] != Status.UNREADABLE:
                    row["overflow"] = bool(at_float16_limit(kernel.measure_alone(target.view))[0])


@contextmanager
def _paired_again(request: Request) -> Iterator[dict[Place, list[TensorPair]]]:
    """Yield the pairs of a finished run, by their `seq`. Their values can be read meanwhile."""
    settings = load_settings({"resources": {"workers": 0, "dask": None}}, request.settings.model_dump(mode="json"))
    with open_run(replace(request, settings=settings)) as run:
        yield {
            each.place: [pair for op in each.pairing(each.target.read(), each.golden.read()).ops for pair in op.tensors]
            for each in find_rank_steps(run)
            if each.target and each.golden
        }


def _views(pairs: list[TensorPair], line: Line) -> tuple[View, View]:
    """Return the pair that a row measured, with its channels first."""
    target, golden = (tensor.view for tensor in pairs[line.row["seq"]] if tensor and tensor.view)
    golden, order = reshape(golden, target.shape), line.row["golden_layout"]
    if order not in ORDERS or len(order) != len(target.shape) or line.row["layout"] == "FRACTAL_Z":
        return target, golden
    wanted = "NCDHW" if "D" in order else "NCHW"
    return reorder(target, order, wanted), reorder(golden, order, wanted)
