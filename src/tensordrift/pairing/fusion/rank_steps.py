"""The rank-steps of a compiled graph: a device's tree of dumps, against a golden that may have no such tree."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tensordrift.formats.ascend.finding import DEVICE, FRAMEWORK
from tensordrift.formats.records import Dump
from tensordrift.pairing.fusion.unruled import Unruled
from tensordrift.pairing.parts import RankStep, pair_parts
from tensordrift.pairing.traces import Pairing


def is_of_graph(target: Dump, golden: Dump) -> bool:
    return target.format in (DEVICE, FRAMEWORK) or golden.format == DEVICE


def needs_rules(target: Dump, golden: Dump) -> bool:
    return (target.format, golden.format) == (DEVICE, FRAMEWORK)


def graph_rank_steps(
    target: Dump,
    golden: Dump,
    by_name: Pairing,
    ops: Sequence[str],
    steps: Collection[int],
    ranks: Collection[int],
    notes: list[str],
) -> list[RankStep]:
    """Return the rank-steps. Their ops pair by name, unless fusion rules are given later."""
    [only, *others] = golden.parts
    if others or (only.step, only.rank, only.model) != (None, None, None):
        rank_steps = pair_parts(target, _named_as(target, golden), steps, ranks)
    else:
        rank_steps = [replace(rank_step, golden=only) for rank_step in pair_parts(target, target, steps, ranks)]
        rank_steps = rank_steps if steps else _last_steps(rank_steps, notes)
    return [replace(rank_step, pairing=Unruled(by_name, ops)) for rank_step in rank_steps]


def _named_as(target: Dump, golden: Dump) -> Dump:
    """Return the golden under the target's model name, if each side has only one model."""
    ours, theirs = ({part.model for part in dump.parts} for dump in (target, golden))
    if len(ours) == len(theirs) == 1:
        return replace(golden, parts=[replace(part, model=target.parts[0].model) for part in golden.parts])
    return golden


def _last_steps(rank_steps: Sequence[RankStep], notes: list[str]) -> list[RankStep]:
    """Return the last step of each model. A lone golden is of one input, so it stands for that step."""
    last = {(rank_step.rank, rank_step.model): rank_step for rank_step in rank_steps}
    if len(last) < len(rank_steps):
        notes.append("The golden has no steps, so each model's last step was compared with it. --step chooses others.")
    return [rank_step for rank_step in rank_steps if last[rank_step.rank, rank_step.model] is rank_step]
