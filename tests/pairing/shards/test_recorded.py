"""Placements that the dump records: through msprobe's distributed tensors, and as any reader may give them."""

import json

import numpy as np
import pytest

from tensordrift.formats.records import Dump, Op, Part, Tensor, Trace
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.shards.rank_steps import sharded_rank_steps
from tensordrift.tensors.placements import Cut, Partial, Shard
from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import stored
from tensordrift.vocabulary import Role
from tests.dumps import forward, normal, write_msprobe
from tests.sharding import cut, places


@pytest.mark.parametrize(("reduction", "verdict"), [("sum", "pass"), ("avg", "fail")])
@pytest.mark.parametrize("sub_mesh", [False, True])
def test_msprobes_distributed_tensors(tmp_path, compare, reduction, verdict, sub_mesh):
    terms, name = normal(2, 5, 8), "Module.a.Layer.forward.0"
    for rank, place in enumerate(places({"dp": 2, "tp": 2})):
        piece = cut(terms[place["tp"]], [("dp", Shard(0))], {"dp": 2}, place)
        path = write_msprobe(tmp_path / f"target/step0/rank{rank}", {name: forward([], piece)}) / "dump.json"
        mesh, placements = [[0, 1], [2, 3]], [{"Shard": {"dim": 0}}, {"Partial": {"reduce_op": reduction}}]
        recorded = (mesh[place["dp"]], placements[1:]) if sub_mesh else (mesh, placements)
        document = json.loads(path.read_text())
        document["data"][name]["output"][0] |= dict(zip(("device_mesh", "placements"), recorded, strict=True))
        path.write_text(json.dumps(document))
    golden = write_msprobe(tmp_path / "golden", {name: forward([], terms.sum(0))})
    assert compare(tmp_path / "target", golden, shards="auto").verdict == verdict


def dump_of(pieces):
    def trace(array, cuts):
        view = stored(MemoryRegion(__file__, array.tobytes()), "float32", array.shape)
        tensor = Tensor("x", "", Role.OUTPUT, "float32", array.shape, view, cuts=cuts)
        return lambda: Trace([Op("x", "x", [tensor])], ordered=True)

    return Dump("dump", "any", [Part("dump", 0, rank, trace(*held)) for rank, held in pieces.items()], sharded=True)


def test_a_readers_cuts_need_no_declaration():
    terms, mesh, zigzag = normal(2, 3, 16), {"copy": 2, "cp": 2, "tp": 2}, Shard(1, zigzag=True)
    pieces = {
        rank: (
            cut(terms[place["tp"]], [("cp", zigzag)], mesh, place),
            (Cut("cp", zigzag, 2, place["cp"]), Cut("tp", Partial(), 2, place["tp"])),
        )
        for rank, place in enumerate(places(mesh))
    }

    def rows(pieces):
        [unit] = sharded_rank_steps(dump_of(pieces), dump_of({0: (terms.sum(0), ())}), None, NameMapping(), (), ())
        return [target for target, _ in unit.pairing(unit.target.read(), unit.golden.read()).ops[0].tensors]

    *copies, whole = rows(pieces)
    np.testing.assert_allclose(whole.view.read_all(), terms.sum(0), atol=1e-6)
    assert [copy.check.rank for copy in copies] == [4, 5, 6, 7]
    [lacking] = rows({rank: pieces[rank] for rank in (0, 1, 2)})
    assert "lacks a term of [0:3, 4:8 + 8:12] of shape [3, 16], which cp 1, tp 1 should hold" in lacking.damage
