"""Small nights, written straight into a store."""

from datetime import UTC, datetime, timedelta

from tensordrift.diagnosis.faults import Fault, Judgement
from tensordrift.store import arrow, folders, parquet, runs, schema


def write_night(store, age, verdict, job="gpt", captured=None, error=0.0, run=(), **inputs):
    """Return the id of a night that began `age` days ago. `inputs` are columns of night_inputs."""
    started_at, fails = datetime.now(UTC) - timedelta(days=age), verdict == "fail"
    run_id = folders.new_run_id(started_at)
    record = {"run_id": run_id, "kind": "nightly", "name": job, "started_at": started_at, "seconds": 0.0, "notes": []}
    record |= {"target": f"/dumps/{age}", "golden": "/golden", "problems": ["cut"] * (verdict == "incomplete")}
    record["target_environment"] = [("commit", captured)] if captured else None
    record.update(run)
    row = {"step": 0, "rank": 0, "seq": 0, "op": "op", "name": "op.out", "role": "output", "rel_l2": error}
    measured = {
        "tensors": arrow.from_records(schema.TENSORS, [row | {"status": "fault" if fails else "ok"}]),
        "night_inputs": arrow.from_records(schema.NIGHT_INPUTS, [inputs]),
        "op_errors": arrow.from_records(schema.OP_ERRORS, [row | {"faulty": fails, "agrees": not fails}]),
    }
    faults = [Fault(0, 0, "op", "op.out", "scaled", "scaled by 2", seq=0)] * fails
    with folders.staging(store, run_id) as scratch:
        parquet.publish(store, run_id, scratch, runs.assemble(record, measured, Judgement({}, faults, [], [])))
    return run_id
