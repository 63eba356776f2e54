"""Conversions with no orchestrator."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tensordrift.pairing.parts import Unit
from tensordrift.pipeline.convert.conversion import (
    STATE,
    ConvertRequest,
    discover,
    open_conversion,
    output_folder,
    sources_of,
)
from tensordrift.pipeline.convert.stages import Destination, convert_directly, destination
from tensordrift.pipeline.retries import retrying
from tensordrift.pipeline.run import Run
from tensordrift.reports.conversion import ConversionSummary, write_manifest


def convert(request: ConvertRequest, *, show_progress: bool = False) -> ConversionSummary:
    with open_conversion(request) as run:
        sources = retrying(run.settings.resources.retry_delays_seconds, lambda _: discover(run))
        with folder_of(run, request.out) as to:
            return write_manifest(to.out, convert_directly(run, to, sources, show_progress), run.notes)


def save_converted(run: Run, out: str, units: Sequence[Unit], show_progress: bool) -> None:
    with folder_of(run, Path(out)) as to:
        note_saved(run, write_manifest(to.out, convert_directly(run, to, sources_of(run, units), show_progress)))


def folder_of(run: Run, out: Path) -> AbstractContextManager[Destination]:
    inputs = run.request.target, run.request.golden
    return destination(run, Path(output_folder(out, inputs)), out / STATE, inputs)


def note_saved(run: Run, summary: ConversionSummary) -> None:
    run.notes.append(f"Saved in {summary.out}: {summary.tally}.")
