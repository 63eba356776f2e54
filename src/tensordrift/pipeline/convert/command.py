"""A conversion with no orchestrator. It takes the steps of flows/convert.py."""

from collections.abc import Sequence
from pathlib import Path

from tensordrift.pairing.parts import RankStep
from tensordrift.paths import output_folder
from tensordrift.pipeline.convert import stages
from tensordrift.pipeline.convert.request import ConvertRequest
from tensordrift.pipeline.convert.sources import Source, discover, sources_of
from tensordrift.pipeline.run import Run, open_run, retried
from tensordrift.pipeline.stages.split import split
from tensordrift.reports.conversion import ConversionSummary
from tensordrift.runtime.plans import Plan


def convert(request: ConvertRequest) -> ConversionSummary:
    with stages.destination(request.out, [request.target]) as to, open_run(request) as run:
        return stages.write_manifest(run, *write(run, retried(discover)(run), to), to)


def save_converted(run: Run, rank_steps: Sequence[RankStep]) -> None:
    """Write the tensors that a comparison reads into its folder of --save-converted."""
    inputs = run.request.target, run.request.golden
    with stages.destination(output_folder(str(run.request.save_converted), inputs), inputs) as to:
        saved = stages.write_manifest(run, *write(run, sources_of(run, rank_steps), to), to)
    run.notes.append(f"Saved in {saved.out}: {saved.tally}.")


def write(run: Run, sources: Sequence[Source], to: stages.Destination) -> tuple[list[Plan], list[Path]]:
    """Return the plans and the batches' results. Files that several workers wrote are not yet in place."""
    plans = retried(stages.plan_conversion)(run, sources, to)
    return plans, run.map(retried(stages.convert), split(run, plans), to)
