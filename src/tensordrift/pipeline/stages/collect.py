"""Collect: put the measurements of all steps and ranks into the run's tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tensordrift.diagnosis import joining
from tensordrift.pipeline.run import Run, Workplace
from tensordrift.pipeline.stages import slices
from tensordrift.pipeline.stages.grids import with_grids
from tensordrift.pipeline.stages.second_look import with_excess
from tensordrift.pipeline.stages.slices import RankSlice, Sliced
from tensordrift.pipeline.stages.stacking import Results, tables_of
from tensordrift.runtime import scratch
from tensordrift.runtime.dispatch import BatchResult
from tensordrift.runtime.plans import Plan
from tensordrift.settings import Settings


def collect(
    run: Run,
    plans: Sequence[Plan],
    measured: Sequence[Path],
    recomputed: Sequence[Path] = (),
    further: Sequence[Path] = (),
) -> Path:
    """Return the file of the run's tables, or of its slices. `tensors` is complete but for what judging gives."""
    path, files = run.scratch / "collected", (measured, recomputed, further)
    if cut := slices.cut(run, plans):
        scratch.save(path, _in_slices(run, cut, files))
    else:
        results = Results(*(list(map(scratch.load, each)) for each in files))
        _note_resumed(run, [found.resumed for found in results.measured])
        scratch.save(path, tables_of(run, plans, results))
    return path


def _in_slices(run: Run, cut: list[RankSlice], files: Sequence[Sequence[Path]]) -> Sliced:
    owners, resumed = defaultdict(list), []
    shares: list[list[list[Path]]] = [[[] for _ in files] for _ in cut]
    for number, each in enumerate(cut):
        for plan in each.plans:
            owners[plan.number].append(number)
    for kind, paths in enumerate(files):
        for path in paths:
            found: BatchResult = scratch.load(path)
            resumed += [found.resumed] * (paths is files[0])
            for number, share in _shared_out(found, paths is files[0], owners):
                scratch.save(own := path.with_name(f"{path.name}-slice-{number}"), share)
                shares[number][kind].append(own)
    _note_resumed(run, resumed)
    done = slices.in_workers(
        run,
        "Collecting results",
        _collect_slice,
        [(each, run.settings, own) for each, own in zip(cut, shares, strict=True)],
    )
    others, problems, notes = zip(*done, strict=True)
    run.problems += joining.remarks(problems)
    run.notes += joining.remarks(notes)
    names = dict.fromkeys(name for tables in others for name in tables)
    return Sliced(cut, {name: pa.concat_tables(each[name] for each in others if name in each) for name in names})


def _shared_out(
    found: BatchResult, is_measured: bool, owners: Mapping[int, list[int]]
) -> Iterator[tuple[int, BatchResult]]:
    """Yield the number of each slice that has a share in a batch's results, with that share."""
    of_pieces = found.pieces["plan"]
    # The plan of each extra: a measurement belongs to its piece, and the others name their rows.
    of_extras = of_pieces[: len(found.extras)].tolist() if is_measured else [plan for (plan, _), _ in found.extras]
    plans = {*of_pieces.tolist(), *of_extras, *(plan for plan, _ in found.failures)}
    # The sums over ranks have a plan of their own, whose failures the first slice reports.
    for number in sorted({number for plan in plans for number in owners.get(plan, [0])}):
        own = {plan for plan in plans if number in owners.get(plan, [0])}
        is_own = np.isin(of_pieces, list(own))
        chunks = np.repeat(is_own, found.pieces["stop"] - found.pieces["start"]) if len(found.sums) else np.s_[:]
        failures = {key: why for key, why in found.failures.items() if key[0] in own}
        extras = [each for each, plan in zip(found.extras, of_extras, strict=True) if plan in own]
        yield number, BatchResult(found.pieces[is_own], failures, found.sums[chunks], extras)


def _collect_slice(
    ranks: RankSlice, settings: Settings, files: Sequence[Sequence[Path]]
) -> tuple[dict[str, pa.Table], list[str], list[str]]:
    """Return the slice's other tables, its problems and its notes, once its rows of `tensors` are saved."""
    here = Workplace(settings)
    tables = tables_of(here, ranks.plans, Results(*(list(map(scratch.load, each)) for each in files)))
    tensors = with_excess(here, ranks.plans, with_grids(here, ranks.plans, tables.pop("tensors")))
    ranks.save("rows", tensors, tensors["step"])
    return tables, here.problems, here.notes


def _note_resumed(run: Run, resumed: Sequence[bool]) -> None:
    if any(resumed):
        run.notes.append(f"{sum(resumed):,} of {len(resumed):,} batches were taken from a run that was interrupted.")
