"""The compare flow: find where a target run's tensors first part from those of a golden run.

A rank-step is one step of one rank. pipeline/compare.py takes the same steps with no Prefect, for `--direct`.
"""

from typing import Any

from tensordrift.flows.declaring import flow, open_flow_run
from tensordrift.flows.server.outages import run_flow
from tensordrift.pipeline.request import Request
from tensordrift.reports.summary import Summary
from tensordrift.tasks import compare as tasks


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
    request = Request.of_flow(**locals())
    with open_flow_run(request) as run:
        # Plan from metadata. No values are read yet.
        rank_steps = tasks.discover(run)
        if request.has_fusion_rules:
            rank_steps = tasks.parse_fusion_rules(run, rank_steps)
        if request.save_converted:
            tasks.save_converted(run, rank_steps)
        plans = tasks.pair(run, rank_steps)

        # A task a batch, side by side in worker processes.
        measured, recomputed, further = run.map_in_step(
            # Read each pair of tensors once.
            (tasks.convert_and_compare, tasks.split(run, plans)),
            # Compute each op again from the target's own inputs, which gives the error that the op itself adds.
            (tasks.recompute, tasks.split_ops(run, plans)),
            # Measure what only some rows have: a weight's update, the distributions of logits, each rank's part.
            (tasks.measure_further, tasks.split_further(run, plans)),
        )
        tables = tasks.merge_ranks(run, plans, measured, recomputed, further)

        # Tell faults from noise, as diagnosis/judge.py describes, and write the Parquet tables.
        judgement = tasks.judge(run, plans, tables)
        return tasks.publish(run, tables, judgement)


def run_request(request: Request) -> Summary:
    """Return the flow's result for a request that has been checked. Its parameters show in Prefect's UI."""
    return run_flow(compare, request)
