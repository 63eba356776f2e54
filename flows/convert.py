"""The convert flow."""

from typing import Any

from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.flows.server.outages import outlasting
from tensordrift.pipeline.convert.request import ConvertRequest
from tensordrift.pipeline.convert.stages import destination
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.tasks.compare import split
from tensordrift.tasks.convert import convert_batch, discover, plan_conversion, write_manifest


@flow("convert")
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
    with destination(request.out, [request.target]) as folder, open_flow_run(request) as run:
        sources = discover(run)
        plans = plan_conversion(run, sources, folder)
        batches = split(run, plans)
        written = run.map(convert_batch, batches, folder)
        return write_manifest(run, plans, written, folder)


def run_request(request: ConvertRequest) -> ConversionSummary:
    """Return the flow's result for a request that has been checked. Its parameters show in Prefect's UI."""
    given = request.layout, request.to, list(request.plugins), request.settings.model_dump(mode="json")
    return outlasting(convert, request.target, str(request.out), *given)
