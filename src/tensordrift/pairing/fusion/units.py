"""The units of a compiled graph: a device's tree of dumps, against a golden that may have no such tree."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tensordrift.formats.ascend.finding import DEVICE, FRAMEWORK
from tensordrift.formats.records import Dump
from tensordrift.pairing.fusion.unruled import Unruled
from tensordrift.pairing.parts import Unit, pair_parts
from tensordrift.pairing.traces import Pairing


def is_of_graph(target: Dump, golden: Dump) -> bool:
    return target.format in (DEVICE, FRAMEWORK) or golden.format == DEVICE


def needs_rules(target: Dump, golden: Dump) -> bool:
    return (target.format, golden.format) == (DEVICE, FRAMEWORK)


def graph_units(
    target: Dump,
    golden: Dump,
    by_name: Pairing,
    ops: Sequence[str],
    steps: Collection[int],
    ranks: Collection[int],
    notes: list[str],
) -> list[Unit]:
    """Their ops pair by name, until rules say better."""
    [only, *others] = golden.parts
    if others or (only.step, only.rank, only.model) != (None, None, None):
        units = pair_parts(target, _named_as(target, golden), steps, ranks)
    else:
        units = [replace(unit, golden=only) for unit in pair_parts(target, target, steps, ranks)]
        units = units if steps else _last_steps(units, notes)
    return [replace(unit, pairing=Unruled(by_name, ops)) for unit in units]


def _named_as(target: Dump, golden: Dump) -> Dump:
    """With one model on each side, their names do not matter."""
    ours, theirs = ({part.model for part in dump.parts} for dump in (target, golden))
    if len(ours) == len(theirs) == 1:
        return replace(golden, parts=[replace(part, model=target.parts[0].model) for part in golden.parts])
    return golden


def _last_steps(units: Sequence[Unit], notes: list[str]) -> list[Unit]:
    """A lone golden is of one input, so it stands for the last step of each model."""
    last = {(unit.rank, unit.model): unit for unit in units}
    if len(last) < len(units):
        notes.append("The golden has no steps, so each model's last step was compared with it. --step chooses others.")
    return [unit for unit in units if last[unit.rank, unit.model] is unit]
