"""The convert flow."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow

from tensordrift.pipeline.convert.conversion import ConvertRequest, Source, open_conversion
from tensordrift.pipeline.convert.direct import folder_of
from tensordrift.pipeline.measure import measure_all
from tensordrift.pipeline.request import require_absolute
from tensordrift.pipeline.run import Run
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.tasks import convert as tasks
from tensordrift.tasks.policy import retried
from tensordrift.tasks.progress import progress
from tensordrift.tasks.split import split


@flow(name="tensordrift-convert", persist_result=False)
def convert(
    source: str,
    out: str,
    layout: str | None = None,
    to: str = "npy",
    plugins: list[str] | None = None,
    config: str | dict[str, Any] | None = None,
) -> ConversionSummary:
    """Write every tensor of a dump as a plain file. Paths must be absolute, as for the compare flow."""
    require_absolute(source=source, out=out, plugins=plugins, config=config)
    request = ConvertRequest.checked(source, out, layout, to, plugins, config)
    with open_conversion(request) as run:
        return convert_sources(run, request.out, retried(tasks.discover, run)(run))


def convert_sources(run: Run, out: Path, sources: Sequence[Source]) -> ConversionSummary:
    """The stages that a comparison with --save-converted runs too."""
    with folder_of(run, out) as to:
        plans = retried(tasks.plan, run)(run, to, sources)
        batches = split(run, plans)
        with progress(sum(batch.bytes for batch in batches)) as advance:
            finished = measure_all(run, batches, partial(retried(tasks.convert, run), run, to), advance)
        return tasks.write_manifest(run, to, plans, finished)


def run_request(request: ConvertRequest) -> ConversionSummary:
    """Run the flow for a request that has been checked."""
    given = request.layout, request.to, list(request.plugins), request.settings.model_dump(mode="json")
    return convert(request.target, str(request.out), *given)
