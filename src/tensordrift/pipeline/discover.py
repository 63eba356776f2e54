"""Stage 1: find the steps and ranks of both dumps, and pair them by number."""

from dataclasses import replace

from tensordrift.errors import InputError
from tensordrift.formats import discovery
from tensordrift.formats.ascend.converters import with_scripts
from tensordrift.formats.ascend.finding import DEVICE, FRAMEWORK
from tensordrift.formats.records import Dump
from tensordrift.pairing.fusion.places import pair_tree
from tensordrift.pairing.fusion.unruled import Unruled
from tensordrift.pairing.mapping.loading import load_mapping
from tensordrift.pairing.narrowing import narrowed
from tensordrift.pairing.parts import Unit, pair_parts
from tensordrift.pairing.shards.units import sharded_units
from tensordrift.pipeline.noise import noise_units
from tensordrift.pipeline.run import Run
from tensordrift.vocabulary import Side


def discover(run: Run) -> list[Unit]:
    request = run.request
    target, golden = _dump(run, request.target, Side.TARGET), _dump(run, request.golden, Side.GOLDEN)
    if request.target == request.golden:
        run.notes.append("The target and the golden are the same path.")
    if request.pairs_only:
        run.problems.append("No values were read, as --pairs-only asks. The pairs are in `tensors` and `op_mapping`.")
    elif request.max_elements:
        run.notes.append(f"Only the first {request.max_elements:,} elements of each tensor were compared.")
    units = [replace(unit, pairing=narrowed(unit.pairing, request.elements)) for unit in _units(run, target, golden)]
    return [*units, *noise_units(run, golden, units)]


def _dump(run: Run, path: str, side: Side) -> Dump:
    dump = discovery.discover(path, side, run.settings)
    run.notes += dump.notes
    return replace(dump, parts=with_scripts(dump.parts, run.request.plugins))


def _units(run: Run, target: Dump, golden: Dump) -> list[Unit]:
    request, mapping = run.request, load_mapping(run.request.mapping)
    of_graph = not request.shards and (
        request.has_rules or target.format in (DEVICE, FRAMEWORK) or golden.format == DEVICE
    )
    if of_graph:
        units, notes = pair_tree(target, golden, request.steps, request.ranks)
        run.notes += notes
        if (target.format, golden.format) == (DEVICE, FRAMEWORK) and not request.has_rules:
            run.notes.append("Ops were paired by name, which is wrong for fused ones. Give --fusion-rules.")
        return [replace(unit, pairing=Unruled(mapping, request.ops)) for unit in units]
    if request.ops:
        raise InputError("--op chooses among the ops of an Ascend graph. For other dumps, use `ignore` in a --mapping.")
    if request.shards or target.sharded or golden.sharded:
        return sharded_units(target, golden, request.shards, mapping, request.steps, request.ranks)
    return [replace(unit, pairing=mapping) for unit in pair_parts(target, golden, request.steps, request.ranks)]
