"""Nights of any size, written straight into a store. Their numbers are random; their columns are filled as a run's."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.store import arrow, folders, history, parquet, runs, schema

_SLOTS = ("input.0", "input.1", "parameters.weight", "output.0")
_ROLES = ("input", "input", "parameter", "output")
_LIMIT = 0.03


def op_name(number: int) -> str:
    return f"Module.model.layers.{number // 20}.block{number % 20}.Linear.forward.0"


def write_run(
    store: Path, rows: int, ranks: int, faulty: bool, started_at: datetime | None = None
) -> tuple[str, Fault]:
    """A night of the job "synthetic", and the one fault that it has if it is faulty."""
    started_at = started_at or datetime.now(UTC)
    per_rank = rows // ranks // len(_SLOTS) * len(_SLOTS)
    rank, seq = np.divmod(np.arange(per_rank * ranks), per_rank)
    op_seq, slot = np.divmod(seq, len(_SLOTS))
    random = np.random.default_rng(started_at.toordinal())
    ops = pa.array([op_name(number) for number in range(per_rank // len(_SLOTS))]).take(op_seq)
    names = pc.binary_join_element_wise(ops, pa.array(_SLOTS).take(slot), ".")
    error = 0.002 * (1 + 3 * seq / per_rank) * random.lognormal(0, 0.2, len(seq))
    status = np.zeros(len(seq), np.int8)
    born = (ranks // 2) * per_rank + per_rank // 8 * len(_SLOTS) + _ROLES.index("output")
    fault = Fault(0, ranks // 2, ops[born].as_py(), names[born].as_py(), "scaled", "scaled by 2", seq=int(seq[born]))
    if faulty:
        later = (rank == fault.rank) & (seq > fault.seq)
        error[later] *= 30
        status[later], status[born], error[born] = 2, 1, 1.0

    def constant(value: object) -> pa.Array:
        return pa.repeat(value, len(seq))

    columns = {name: pa.array(random.random(len(seq))) for name, kind in schema.TENSORS.items() if kind == schema.FLOAT}
    columns |= {"step": constant(0), "rank": pa.array(rank), "seq": pa.array(seq), "op_seq": pa.array(op_seq)}
    columns |= {"op": ops, "name": names, "golden_name": names, "role": pa.array(_ROLES).take(slot)}
    columns |= {"rel_l2": pa.array(error), "evidence": constant("values")}
    columns |= {"dtype": constant("bfloat16"), "golden_dtype": constant("float32"), "shape": constant([8, 512, 768])}
    statuses = pa.array(["ok", "fault", "inherited"]).take(status)
    judgement = Judgement({"status": statuses, "limit_rel_l2": constant(_LIMIT)}, [fault] * faulty, [], [])
    run_id = folders.new_run_id(started_at)
    record = {"run_id": run_id, "kind": "nightly", "name": "synthetic", "started_at": started_at, "seconds": 0.0}
    record |= {"target": f"/dumps/{started_at:%F}", "golden": "/dumps/golden", "problems": [], "notes": []}
    with folders.staging(store, run_id) as scratch:
        tables = runs.assemble(record, {"tensors": arrow.table(schema.TENSORS, columns)}, judgement)
        parquet.publish(store, run_id, scratch, tables | {"op_errors": history.op_errors(tables["tensors"])})
    return run_id, fault
