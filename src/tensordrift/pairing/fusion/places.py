"""Pairing the parts of a device's tree of dumps with a golden that has no such tree."""

from collections.abc import Collection
from dataclasses import replace

from tensordrift.formats.records import Dump
from tensordrift.pairing.parts import Unit, pair_parts


def pair_tree(
    target: Dump, golden: Dump, steps: Collection[int], ranks: Collection[int]
) -> tuple[list[Unit], list[str]]:
    """The units, and notes. A lone golden is of one input, so it stands for each model's last step, or those chosen."""
    [only, *others] = golden.parts
    if others or (only.step, only.rank, only.model) != (None, None, None):
        if len(ours := {part.model for part in target.parts}) == 1 == len({part.model for part in golden.parts}):
            [model] = ours
            golden = replace(golden, parts=[replace(part, model=model) for part in golden.parts])
        return pair_parts(target, golden, steps, ranks), []
    units = [replace(unit, golden=only) for unit in pair_parts(target, target, steps, ranks)]
    last = {(unit.rank, unit.model): unit for unit in units}
    if steps or len(last) == len(units):
        return units, []
    note = "The golden has no steps, so each model's last step was compared with it. --step chooses others."
    return [unit for unit in units if last[unit.rank, unit.model] is unit], [note]
