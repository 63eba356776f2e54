"""Stage 1: find the steps and ranks of both dumps, and pair them by number."""

from dataclasses import replace

from tensordrift.formats import discovery
from tensordrift.pairing.mapping.loading import load_mapping
from tensordrift.pairing.parts import Unit, pair_parts
from tensordrift.pipeline.noise import noise_units
from tensordrift.pipeline.run import Run
from tensordrift.vocabulary import Side


def discover(run: Run) -> list[Unit]:
    request = run.request
    target = discovery.discover(request.target, Side.TARGET, run.settings)
    golden = discovery.discover(request.golden, Side.GOLDEN, run.settings)
    run.notes += [*target.notes, *golden.notes]
    if request.target == request.golden:
        run.notes.append("The target and the golden are the same path.")
    mapping = load_mapping(request.mapping)
    units = [replace(unit, pairing=mapping) for unit in pair_parts(target, golden, request.steps, request.ranks)]
    return [*units, *noise_units(run, golden, units)]
