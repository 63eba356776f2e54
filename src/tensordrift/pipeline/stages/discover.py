"""Discover: find the steps and ranks of both dumps, and pair them by number."""

import os
from dataclasses import replace

from tensordrift import storage
from tensordrift.diagnosis.verdict.asked import Asked
from tensordrift.errors import InputError
from tensordrift.formats import discovery
from tensordrift.formats.ascend.converters import with_scripts
from tensordrift.formats.records import Dump
from tensordrift.pairing import setups
from tensordrift.pairing.fusion.rank_steps import graph_rank_steps, is_of_graph, needs_rules
from tensordrift.pairing.logits import Recogniser
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.narrowing import narrowed
from tensordrift.pairing.parts import RankStep, absent_ranks, left_out_by_paths, pair_parts
from tensordrift.pairing.samples.pairing import SamplePairing
from tensordrift.pairing.samples.rank_steps import Starts, over_steps
from tensordrift.pairing.shards.declarations import is_word
from tensordrift.pairing.shards.rank_steps import sharded_rank_steps
from tensordrift.pairing.values import pairing as by_values
from tensordrift.pipeline.run import Run
from tensordrift.pipeline.stages.noise import noise_rank_steps
from tensordrift.vocabulary import AUTO, Side


def discover(run: Run) -> list[RankStep]:
    """Return the steps and ranks of both dumps, paired by number."""
    request, mapping = run.request, by_values.load(run.request.mapping)
    target, golden = find_dump(run, request.target, Side.TARGET), find_dump(run, request.golden, Side.GOLDEN)
    note_same_path(run)
    run.notes += setups.differences(target, golden)
    if request.pairs_only:
        run.problems.append("No values were read, as --pairs-only asks. The pairs are in `tensors` and `op_mapping`.")
    elif request.max_elements:
        run.notes.append(f"Only the first {request.max_elements:,} elements of each tensor were compared.")
    reads_all, has_ranks = request.elements is None, len({part.rank for part in target.parts}) > 1
    by_name = reads_all and mapping == NameMapping() and not request.has_fusion_rules
    plain = {id(part) for dump in (target, golden) if by_name and dump.format == "msprobe" for part in dump.parts}
    rank_steps = [
        replace(
            each,
            recomputes=run.settings.recompute and reads_all,
            measures_further=reads_all,
            logits=run.settings.logits,
            reads_unpaired=reads_all,
            may_hold_shards=has_ranks and each.rank is not None,
            may_repeat={id(each.target), id(each.golden)} <= plain,
        )
        for each in _rank_steps(run, target, golden, mapping)
    ]
    run.notes[:0] = left_out_by_paths(target, golden, rank_steps, request.steps, request.ranks)
    if request.noise_run:
        noise = discovery.discover(request.noise_run, Side.TARGET, run.settings, "noise run")
        rank_steps += noise_rank_steps(noise, golden, rank_steps, mapping)
    return [replace(each, pairing=narrowed(each.pairing, request.elements)) for each in rank_steps]


def note_same_path(run: Run) -> None:
    request = run.request
    if _is_same(request.target, request.golden):
        run.notes.append("The target and the golden are the same path.")
    if request.noise_run and _is_same(request.target, request.noise_run):
        run.notes.append("The target is its own noise run, which excuses nearly any error of it.")


def _is_same(first: str, second: str) -> bool:
    return first == second if any(map(storage.source_of, (first, second))) else os.path.samefile(first, second)


def find_dump(run: Run, path: str, side: Side, noun: str | None = None) -> Dump:
    """Return one side's dump, and add its notes and problems to the run's. Messages call it `noun`, or by its side."""
    dump, chosen = discovery.discover(path, side, run.settings, noun), run.request.ranks
    run.notes += dump.notes
    if dump.setup:
        run.setups[side] = dump.setup
    if missing := [rank for rank in dump.missing_ranks if not chosen or rank in chosen]:
        run.problems.append(absent_ranks(noun or side, missing, path))
    return replace(dump, parts=with_scripts(dump.parts, run.request.plugins))


def _rank_steps(run: Run, target: Dump, golden: Dump, mapping: NameMapping) -> list[RankStep]:
    """Return the rank-steps, to be paired through a compiled graph, with their shards joined, or rank by rank."""
    request = run.request
    if not request.shards and (request.has_fusion_rules or is_of_graph(target, golden)):
        if needs_rules(target, golden) and not request.has_fusion_rules:
            run.notes.append("Ops were paired by name, which is wrong for fused ones. Give --fusion-rules.")
        return graph_rank_steps(target, golden, mapping, request.ops, request.steps, request.ranks, run.notes)
    if request.ops:
        advice = Asked.of(request.arguments()).how_to_leave_out
        raise InputError(
            f"--op chooses among the ops of an Ascend graph. To leave out an op of another dump, {advice}."
        )
    shards = request.shards or (None if request.ranks else setups.shards_for(target, golden))
    starts = Starts(target, golden) if run.settings.by_samples else None
    if starts and not (shards or request.ranks or target.sharded or golden.sharded) and starts.share_ranks():
        shards = AUTO
    if shards or target.sharded or golden.sharded:
        found = sharded_rank_steps(target, golden, shards, mapping, request.steps, request.ranks)
    else:
        found = [replace(each, pairing=mapping) for each in pair_parts(target, golden, request.steps, request.ranks)]
    if not starts:
        return found
    # A file of the user's says how all of the ranks go together.
    joins_ranks, logits = not shards or is_word(shards), Recogniser(run.settings.logits)
    most = run.settings.rules.max_unpaired
    return [
        replace(
            each, pairing=SamplePairing(each.pairing, mapping, logits, (each.step, each.rank or 0), joins_ranks, most)
        )
        for each in (over_steps(found) if not request.steps and starts.share_steps() else found)
    ]
