"""The compare flow."""

from typing import Any

from tensordrift.flows.declaring import flow
from tensordrift.flows.outages import run_flow
from tensordrift.pipeline import sequences
from tensordrift.pipeline.request import Request
from tensordrift.reports.summary import Summary
from tensordrift.tasks.stages import TASKS


@flow("compare")
def compare(
    target: str,
    golden: str,
    store: str,
    steps: list[int] | None = None,
    ranks: list[int] | None = None,
    mapping: list[str] | None = None,
    noise_run: str | None = None,
    shards: str | None = None,
    fusion_rules: str | None = None,
    quant_rules: str | None = None,
    unfused_rules: str | None = None,
    ops: list[str] | None = None,
    pairs_only: bool = False,
    max_elements: int | None = None,
    kl: bool = False,
    plugins: list[str] | None = None,
    save_converted: str | None = None,
    config: str | dict[str, Any] | None = None,
    name: str | None = None,
    labels: dict[str, str] | None = None,
) -> Summary:
    """Compare two dumps into a store. Paths must be absolute, since a worker runs flows in a temporary folder."""
    return sequences.compare(Request.of_flow(**locals()), TASKS)


def run_request(request: Request) -> Summary:
    """Run the flow for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(compare, request)
