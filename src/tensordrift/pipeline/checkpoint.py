"""The stages that a check of two checkpoints has of its own: discover and judge. All others are a comparison's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, numbers, text
from tensordrift.diagnosis.faults import Judgement, Kind
from tensordrift.diagnosis.keys import judge_keys
from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.formats.checkpoints.finding import find, is_sharded
from tensordrift.pairing.aoa import syntax
from tensordrift.pairing.keys import KeyPairing
from tensordrift.pairing.parts import Unit
from tensordrift.paths import existing
from tensordrift.pipeline import scratch
from tensordrift.pipeline.discover import note_same_path
from tensordrift.pipeline.explain import explain
from tensordrift.pipeline.plans import UnitPlan
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Evidence, Side, Status

_MOST_EXPLAINED, _MOST_ELEMENTS = 1000, 1 << 27


@dataclass(frozen=True)
class CheckpointRequest(Request):
    kind: str = "checkpoint"
    aoa: str | None = None
    aoa_reverse: bool = False
    keys_only: bool = False

    @classmethod
    def checked(
        cls,
        target: StrPath,
        golden: StrPath,
        *,
        aoa: StrPath | None = None,
        aoa_reverse: bool = False,
        keys_only: bool = False,
        **shared: Any,
    ) -> "CheckpointRequest":
        """`shared` is the store, the config, the name and the labels."""
        if aoa_reverse and aoa is None:
            raise InputError("--aoa-reverse turns an AOA file around. Give that file with --aoa.")
        for path, side in ((target, Side.TARGET), (golden, Side.GOLDEN)):
            existing(path, side, "a checkpoint's folder or file")
        mapping = None if aoa is None else existing(aoa, "AOA file", "a text file with a statement a line")
        request = cls.of(target, golden, **shared)
        return replace(request, aoa=mapping, aoa_reverse=aoa_reverse, keys_only=keys_only)

    def arguments(self) -> dict[str, Any]:
        return {"aoa": self.aoa, "aoa_reverse": self.aoa_reverse, "keys_only": self.keys_only}


def discover(run: Run) -> list[Unit]:
    """A checkpoint is one unit, however many ranks saved it."""
    request = run.request
    assert isinstance(request, CheckpointRequest)
    pairing = KeyPairing(syntax.load(request.aoa) if request.aoa else (), request.aoa_reverse, request.keys_only)
    note_same_path(run)
    target, golden = find(request.target, Side.TARGET), find(request.golden, Side.GOLDEN)
    rank = None if is_sharded(target.path) else 0
    return [Unit(0, rank, None, target, golden, pairing, whole_golden=is_sharded(golden.path))]


def judge(run: Run, plans: Sequence[UnitPlan], merged: Path) -> tuple[Path, Path]:
    """The files of the tables, now with one row of `tensors` a key, and of the judgement."""
    tables = scratch.load(merged)
    tables |= _checks_apart(tables["tensors"])
    judgement = judge_keys(tables["tensors"], tables.get("key_checks"), run.settings.checkpoint.tolerance)
    judgement = _explained(run, plans, tables["tensors"], judgement)
    paths = run.scratch / "keys", run.scratch / "judgement"
    scratch.save(paths[0], tables)
    scratch.save(paths[1], judgement)
    return paths


def _explained(run: Run, plans: Sequence[UnitPlan], tensors: pa.Table, judgement: Judgement) -> Judgement:
    """A second look is slower than the first, so when many keys differ only the first of them get one."""
    seqs = np.array([fault.seq for fault in judgement.faults if fault.kind == Kind.UNEXPLAINED])
    elements = np.cumsum(numbers(tensors["n"])[np.isin(numbers(tensors["seq"]), seqs)])
    most = min(int(np.searchsorted(elements, _MOST_ELEMENTS)) + 1, _MOST_EXPLAINED)
    if most < len(seqs):
        run.notes.append(f"Only the first {most:,} of {len(seqs):,} differing keys were examined for their kind.")
    return explain(run, plans, tensors, judgement, most)


def _checks_apart(rows: pa.Table) -> Mapping[str, pa.Table]:
    """The rows of checks, which follow their key's, go to a table of their own."""
    is_key = pc.is_null(rows["check_kind"])
    paired = pc.and_(pc.is_valid(rows["shape"]), pc.is_valid(rows["golden_shape"]))
    by_shape = pc.and_(paired, among(rows["status"], Status.SKIPPED, Status.SHAPE_MISMATCH))
    evidence = pc.if_else(by_shape, text(Evidence.SHAPE), rows["evidence"])
    tables = {"tensors": arrow.with_columns(rows, {"evidence": evidence}).filter(is_key)}
    if checks := rows.filter(pc.invert(is_key)):
        columns = {
            "seq": tables["tensors"]["seq"].take(checks["op_seq"]),
            **{name: checks[name] for name in ("name", "n", "n_diff")},
            "kind": checks["check_kind"],
            "detail": checks["check_detail"],
            "damage": checks["reason"],
        }
        tables["key_checks"] = arrow.table(schema.TABLES["key_checks"], columns)
    return tables
