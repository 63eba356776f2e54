"""Why a run that shows no fault still cannot pass: too much of it was not compared."""

from collections import defaultdict

import numpy as np

from tensordrift.diagnosis.arrays import Flags, changes
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.ops import lookup
from tensordrift.ops.spec import Trait
from tensordrift.pairing.parts import number_ranges
from tensordrift.settings import Rules
from tensordrift.vocabulary import UNREAD, Role, Side, Status

_SHOWN = 3


def problems(rows: Rows, rules: Rules) -> list[str]:
    """Return a sentence for each way in which the comparison falls short."""
    return [*unreadable(rows), *_missing_parts(rows)] or _too_little(rows, rules)


def is_missing(rows: Table, side: Side) -> Flags:
    """Return the rows of the rank-steps in which a side has no tensor at all."""
    held = rows.has("golden_name") if side is Side.GOLDEN else rows.has("dtype") | ~rows.has("golden_name")
    rank_steps = np.cumsum(changes(rows["step"], rows.codes("rank")[0], rows.codes("model")[0]))
    missing: Flags = (np.bincount(rank_steps, held) == 0)[rank_steps]
    return missing


def unreadable(rows: Rows) -> list[str]:
    """Return a problem for each of the first files that cannot be read."""
    reasons = list(dict.fromkeys(rows.take("reason", np.flatnonzero(rows.among("status", Status.UNREADABLE)))))
    more = [f"{len(reasons) - _SHOWN:,} more files cannot be read."] if len(reasons) > _SHOWN else []
    return [f"Unreadable: {reason}" for reason in reasons[:_SHOWN]] + more


def _missing_parts(rows: Rows) -> list[str]:
    """Return a problem for the steps and ranks of which one side has no row at all."""
    found = []
    for side, status in ((Side.TARGET, Status.ONLY_GOLDEN), (Side.GOLDEN, Status.ONLY_TARGET)):
        absent = np.flatnonzero(rows.among("status", status) & is_missing(rows, side))
        ranks = defaultdict(set)
        for step, rank in zip(rows.take("step", absent), rows.take("rank", absent), strict=True):
            ranks[step].add(rank)
        steps = defaultdict(list)
        for step in sorted(ranks):
            steps[f"rank {number_ranges(ranks[step])} of " if None not in ranks[step] else ""].append(step)
        found += [
            f"The {side} is missing {listed}step {number_ranges(numbers)}. "
            "Dump it, or choose others with --step and --rank."
            for listed, numbers in list(steps.items())[:_SHOWN]
        ]
    return found


def _too_little(rows: Rows, rules: Rules) -> list[str]:
    judged = (rows.compared | rows.misshapen) & ~rows.is_cross_check
    if not (judged & ~rows.is_scalar).any():
        if rows.among("reason", UNREAD).any():  # as the user asked, and was told
            return []
        return ["Nothing was compared: the two sides have no tensor in common. Check the paths, or give a --mapping."]
    outputs = rows.among("role", Role.OUTPUT, Role.GRADIENT) & ~rows.is_cross_check & ~_fused_away(rows, judged, rules)
    paired, found = np.count_nonzero(outputs & judged), []
    for side, status in (("target", Status.ONLY_TARGET), ("golden", Status.ONLY_GOLDEN)):
        is_alone = outputs & rows.among("status", status)
        if (alone := np.count_nonzero(is_alone)) > rules.max_unpaired * (alone + paired):
            found.append(
                f"Too little was paired: {alone:,} of the {side}'s {alone + paired:,} outputs have no partner "
                f"(rules.max_unpaired is {rules.max_unpaired:g}). Give a --mapping."
            )
        elif alone:
            found += _thin_parts(rows, side, is_alone, outputs & judged, rules.max_unpaired)
    return found


def _thin_parts(rows: Rows, side: str, is_alone: Flags, is_paired: Flags, most: float) -> list[str]:
    """Return a problem for each rank-step that stopped early. Among many, it is too small a share of the whole."""
    starts = np.flatnonzero(changes(rows["step"], rows.codes("rank")[0]))
    alone, total = (np.add.reduceat(chosen, starts, dtype=int) for chosen in (is_alone, is_alone | is_paired))
    thin = np.flatnonzero(alone > most * total)[:_SHOWN]
    return [
        f"Too little was paired in step {step}{'' if rank is None else f', rank {rank}'}: {alone[at]:,} of the "
        f"{side}'s {total[at]:,} outputs have no partner (rules.max_unpaired is {most:g}). "
        "If the other side stopped early, dump it again; if not, give a --mapping."
        for at, step, rank in zip(thin, rows.take("step", starts[thin]), rows.take("rank", starts[thin]), strict=True)
    ]


def _fused_away(rows: Rows, judged: Flags, rules: Rules) -> Flags:
    """Return the unpaired APIs of a fused attention against a plain one. Their module is compared as a whole."""
    lone: Flags = rows.is_alone & rows.is_api
    if not lone.any():
        return lone
    compared = rows.words("parent", lone) & rows.words("op", judged)
    modules = {name for name in compared if lookup.is_listed(name, Trait.ATTENDS, rules.ops.attending)}
    return lone & rows.among("parent", *modules)
