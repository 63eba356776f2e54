"""The rank-steps of a sharded run: one a step, with all of its ranks."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tensordrift.errors import InputError
from tensordrift.formats.records import Dump, Part
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.parts import RankStep, number_ranges, pair_parts
from tensordrift.pairing.shards.declarations import Declared, filled, load_shards
from tensordrift.pairing.shards.gathering import read_ranks
from tensordrift.pairing.shards.sharded import ShardPairing
from tensordrift.paths import location
from tensordrift.tensors.placements import Mesh

MOST_MISSING = 256  # ranks; each costs as much time as one that is there


def sharded_rank_steps(
    target: Dump, golden: Dump, shards: str | None, mapping: NameMapping, steps: Collection[int], ranks: Collection[int]
) -> list[RankStep]:
    """Return a rank-step for each step. `shards` is None for dumps that record their own placements."""
    if ranks:
        raise InputError("A sharded run is compared whole, and needs every rank. Leave out --rank.")
    declared = load_shards(shards) if shards else Declared()
    _require_room(target, "mesh", declared.mesh)
    if several := bool(declared.golden_mesh) or len({part.rank for part in golden.parts}) > 1:
        _require_room(golden, "golden_mesh", declared.golden_mesh or declared.mesh)
        golden = _by_step(golden)
    pairing = ShardPairing(declared, mapping)
    rank_steps = pair_parts(_by_step(target), replace(golden, one_rank=False), steps)
    return [replace(rank_step, rank=None, pairing=pairing, whole_golden=several) for rank_step in rank_steps]


def _by_step(dump: Dump) -> Dump:
    held, count = defaultdict(list), max(part.rank or 0 for part in dump.parts) + 1
    for part in dump.parts:
        held[part.step, part.model].append(part)
    parts = [
        Part(_folder(parts), step, None, partial(read_ranks, parts, count), model)
        for (step, model), parts in held.items()
    ]
    return replace(dump, parts=parts, one_rank=False)


def _folder(parts: Sequence[Part]) -> str:
    return location(os.path.commonpath([part.path for part in parts]))  # which restores a URL's second slash


def _require_room(dump: Dump, key: str, mesh: Mesh | None) -> None:
    ranks = {part.rank or 0 for part in dump.parts}
    room = math.prod(filled(mesh, max(ranks) + 1).values()) if mesh else max(ranks) + 1
    if max(ranks) >= room:
        raise InputError(
            f"{dump.path} has rank {number_ranges(ranks)}, but the mesh of --shards holds ranks 0 to {room - 1}. "
            f"Give it a {key} that holds them all."
        )
    if room - len(ranks) > MOST_MISSING:
        raise InputError(
            f"{dump.path} has only rank {number_ranges(ranks)} of a {key} of {room:,}. "
            "Copy in every host's dump, and number the ranks from 0."
        )
