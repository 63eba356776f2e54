"""The convert flow."""

from typing import Any

from tensordrift.flows.declaring import flow
from tensordrift.pipeline import sequences
from tensordrift.pipeline.convert.conversion import ConvertRequest
from tensordrift.pipeline.request import require_absolute
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.tasks.stages import TASKS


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
    return sequences.convert(ConvertRequest.checked(source, out, layout, to, plugins, config), TASKS)


def run_request(request: ConvertRequest) -> ConversionSummary:
    """Run the flow for a request that has been checked."""
    given = request.layout, request.to, list(request.plugins), request.settings.model_dump(mode="json")
    return convert(request.target, str(request.out), *given)
