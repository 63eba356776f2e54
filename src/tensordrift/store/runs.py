"""A run's tables, put together from its measurements and their judgement."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tensordrift.diagnosis.faults import Judgement
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Verdict

_MOST_REMARKS = 100


def assemble(record: Mapping[str, Any], measured: Mapping[str, pa.Table], judgement: Judgement) -> dict[str, pa.Table]:
    """Return all tables of a run. `record` is its row of `runs`, and `measured` holds the others."""
    problems, notes = (
        list(dict.fromkeys([*record[key], *judged]))[:_MOST_REMARKS]
        for key, judged in (("problems", judgement.problems), ("notes", judgement.notes))
    )
    verdict = Verdict.FAIL if judgement.faults else Verdict.INCOMPLETE if problems else Verdict.PASS
    run = {**record, "verdict": verdict, "problems": problems, "notes": notes, "format_version": schema.FORMAT_VERSION}
    own = {*record["problems"], *record["notes"]}
    run["judged_remarks"] = [remark for remark in (*problems, *notes) if remark not in own]
    faults = [{"position": position, **fault.record()} for position, fault in enumerate(judgement.faults, 1)]
    tables = {
        **measured,
        **judgement.tables,
        "runs": arrow.from_records(schema.RUNS, [run]),
        "faults": arrow.from_records(schema.FAULTS, faults),
    }
    if "tensors" in measured:
        tables["tensors"] = arrow.with_columns(measured["tensors"], judgement.columns)
    return {name: of_run(record["run_id"], rows) for name, rows in tables.items()}


def of_run(run_id: str, rows: pa.Table) -> pa.Table:
    """Return the rows with their column `run_id` filled."""
    coded = pa.array([run_id], pa.string()).dictionary_encode()[0]
    return arrow.with_columns(rows, {"run_id": pa.repeat(coded, len(rows))})
