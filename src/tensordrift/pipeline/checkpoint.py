"""A check of two checkpoints. It has its own ways to discover and to judge; its other stages are a comparison's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.columns import among, numbers, text
from tensordrift.diagnosis.faults import Judgement
from tensordrift.diagnosis.keys import judge_keys
from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.formats.checkpoints.finding import find, is_sharded
from tensordrift.pairing.aoa import syntax
from tensordrift.pairing.keys import KeyPairing
from tensordrift.pairing.parts import RankStep
from tensordrift.pairing.values import pairing as by_values
from tensordrift.paths import existing, existing_dump
from tensordrift.pipeline.compare import measure_rank_steps
from tensordrift.pipeline.request import Request
from tensordrift.pipeline.run import Run, open_run, retried
from tensordrift.pipeline.stages.discover import note_same_path
from tensordrift.pipeline.stages.grids import with_grids
from tensordrift.pipeline.stages.publish import publish
from tensordrift.pipeline.stages.second_look import with_error_maps, with_kinds
from tensordrift.reports.progress import Progress, terminal_progress
from tensordrift.reports.summary import Summary
from tensordrift.runtime import scratch
from tensordrift.runtime.plans import Plan
from tensordrift.store import arrow, schema
from tensordrift.tensors.dtypes import is_quantised
from tensordrift.vocabulary import AUTO, Evidence, Kind, Side, Status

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
        """Return the request. `shared` is the mapping, the store, the config, the name and the labels."""
        if aoa_reverse and aoa is None:
            raise InputError("--aoa-reverse turns an AOA file around. Give that file with --aoa.")
        for path, side in ((target, Side.TARGET), (golden, Side.GOLDEN)):
            existing_dump(path, side, "a checkpoint's folder or file")
        statements = None if aoa is None else existing(aoa, "AOA file", "a text file with a statement a line")
        request = cls.of(target, golden, **shared)
        if statements and request.mapping:
            raise InputError("--aoa and --mapping both say how the keys pair. Give one of them.")
        if keys_only and AUTO in request.mapping:
            raise InputError("--mapping auto reads values. Leave out --keys-only, or give a mapping file.")
        return replace(request, aoa=statements, aoa_reverse=aoa_reverse, keys_only=keys_only)

    def arguments(self) -> dict[str, Any]:
        own = {"aoa": self.aoa, "aoa_reverse": self.aoa_reverse, "keys_only": self.keys_only}
        return own | {"mapping": list(self.mapping)}


def check(request: CheckpointRequest, progress: Progress = terminal_progress) -> Summary:
    """Return the summary of a check with no orchestrator. It takes the steps of flows/checkpoint.py."""
    with open_run(request, progress=progress) as run:
        plans, tables = measure_rank_steps(run, retried(discover)(run))
        return publish(run, *judge(run, plans, tables))


def discover(run: Run) -> list[RankStep]:
    """Return one rank-step, however many ranks saved the checkpoints."""
    request = run.request
    assert isinstance(request, CheckpointRequest)
    statements = syntax.load(request.aoa) if request.aoa else ()
    mapping = by_values.load(request.mapping) if request.mapping else None
    pairing = KeyPairing(statements, request.aoa_reverse, request.keys_only, mapping)
    note_same_path(run)
    target, golden = find(request.target, Side.TARGET), find(request.golden, Side.GOLDEN)
    rank = None if is_sharded(target.path) else 0
    return [RankStep(0, rank, None, target, golden, pairing, whole_golden=is_sharded(golden.path))]


def judge(run: Run, plans: Sequence[Plan], collected: Path) -> tuple[Path, Path]:
    """Return the files of the tables, now with one row of `tensors` a key, and of the judgement."""
    tables = scratch.load(collected)
    tables |= _checks_apart(tables["tensors"])
    tables["tensors"] = _with_grids(run, plans, tables["tensors"])
    judgement = judge_keys(tables["tensors"], tables.get("key_checks"), run.settings)
    judgement = _explained(run, plans, tables["tensors"], judgement)
    paths = run.scratch / "keys", run.scratch / "judgement"
    scratch.save(paths[0], tables)
    scratch.save(paths[1], judgement)
    return paths


def _with_grids(run: Run, plans: Sequence[Plan], tensors: pa.Table) -> pa.Table:
    """Return the table with each key's grid. A quantised key needs one, however near the golden it is."""
    quantised = [dtype for dtype in tensors["dtype"].unique().to_pylist() if is_quantised(dtype)]
    unrounded = pc.if_else(among(tensors["dtype"], *quantised), tensors["dtype"], tensors["golden_dtype"])
    found = with_grids(run, plans, arrow.with_columns(tensors, {"golden_dtype": unrounded}))
    return arrow.with_columns(found, {"golden_dtype": tensors["golden_dtype"]})


def _explained(run: Run, plans: Sequence[Plan], tensors: pa.Table, judgement: Judgement) -> Judgement:
    """Return the judgement, with the kinds of the first differing keys. A second look is too slow for all."""
    seqs = np.array([fault.seq for fault in judgement.faults if fault.kind == Kind.UNEXPLAINED])
    elements = np.cumsum(numbers(tensors["n"])[np.isin(numbers(tensors["seq"]), seqs)])
    most = min(int(np.searchsorted(elements, _MOST_ELEMENTS)) + 1, _MOST_EXPLAINED)
    if most < len(seqs):
        run.notes.append(f"Only the first {most:,} of {len(seqs):,} differing keys were examined for their kind.")
    return with_error_maps(run, plans, tensors, with_kinds(run, plans, tensors, judgement, most))


def _checks_apart(rows: pa.Table) -> Mapping[str, pa.Table]:
    """Return the keys' rows as `tensors`, and the cross-checks that follow each as `key_checks`."""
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
