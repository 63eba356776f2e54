"""The answers of Paddle's and PyTorch's own tools."""

import hashlib
import json
import math

import numpy as np
import pytest

from tensordrift.errors import InputError
from tensordrift.formats.checkpoints.finding import find
from tensordrift.formats.checkpoints.keys import Key
from tensordrift.pairing.aoa import syntax
from tensordrift.pairing.aoa.mapping import KeyMap
from tensordrift.store import parquet
from tensordrift.vocabulary import Side
from tests.conftest import CASES
from tests.dumps import view_of

NAMES = sorted(path.parent.name for path in CASES.glob("checkpoints/*/case.json")) or ["absent"]
CAUSES = {
    "file_missing": "the file is missing",
    "file_truncated": "cut short",
    "metadata_mismatch": "stale",
    "incomplete_tensor": "no piece holds",
}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.parametrize("name", NAMES)
def test_case(cases, cli, sql, in_process, store, name):
    folder = cases / "checkpoints" / name
    case = json.loads((folder / "case.json").read_text())
    expected = case["expected"]
    flags = ["--aoa", folder / case["aoa"], *["--aoa-reverse"] * case["aoa_reverse"]] if case["aoa"] else []
    output = cli("checkpoint", folder / case["target"], folder / case["golden"], *flags, *in_process)
    if expected["error"] == "forbidden_global":  # the object stays inert, and the tensors beside it are read
        assert (output.code, "left unread" in output.out) == (0, True)
    elif expected["error"]:
        assert output.code in (2, 3)
        assert CAUSES[expected["error"]] in output.out + output.err
    else:
        [run] = (store / "runs").iterdir()
        tensors, faults = (parquet.read(store, run.name, table).to_pylist() for table in ("tensors", "faults"))
        assert findings(tensors, faults) == expected
        failing = [row for row in tensors if row["n_diff"] and row["dtype"] == row["golden_dtype"]]
        failing += [
            key for what in ("missing", "unexpected", "shape_mismatch", "replica_mismatch") for key in expected[what]
        ]
        assert output.code == 1 if failing else output.code == 0 or expected["differing"]
        check_tensors(folder, case)
        check_plan(records(folder / "plan.jsonl"), sql("FROM key_pieces") if case["aoa"] else [])


def findings(tensors, faults):
    tensors = sorted(tensors, key=lambda row: row["name"])

    def mismatches(column):
        pairs = [{"key": row["name"], "target": row[column], "golden": row[f"golden_{column}"]} for row in tensors]
        return [pair for pair in pairs if None not in pair.values() and pair["target"] != pair["golden"]]

    def difference(row):
        largest = None if row["n_nonfinite_diff"] else pytest.approx(row["max_abs_err"], rel=1e-6)
        return {"key": row["name"], "elements": row["n_diff"], "max_abs_diff": largest}

    def faulty(kind):
        return sorted(fault["tensor"] for fault in faults if fault["kind"] == kind)

    return {
        "error": None,
        **{kind: faulty(kind) for kind in ("missing", "unexpected")},
        **{how: [row["name"] for row in tensors if row["op_type"] == how] for how in ("initialised", "removed")},
        **{f"{column}_mismatch": mismatches(column) for column in ("shape", "dtype")},
        "differing": [difference(row) for row in tensors if row["n_diff"]],
        "equal": sum(row["n_diff"] == 0 for row in tensors),
        "replica_mismatch": faulty("replica_drift"),
    }


def check_tensors(folder, case):
    def described(side, name, key):
        digest = hashlib.sha256(key.view.read_all().tobytes()).hexdigest()[:16]
        return {"side": side, "key": name, "shape": list(key.shape), "dtype": key.dtype, "sha256": digest}

    found = [
        described(side, *item) for side in Side for item in find(str(folder / case[side]), side).read().keys.items()
    ]
    assert {(r["side"], r["key"]): r for r in found} == {
        (r["side"], r["key"]): r for r in records(folder / "tensors.jsonl")
    }


def check_plan(plan, pieces):
    """Paddle cuts finer than we do, so what must agree is how many elements each source gives to each key."""
    for record in plan:
        ours, theirs = {}, {}
        for piece in pieces:
            if piece["name"] == record["key"]:
                ours[piece["source"]] = ours.get(piece["source"], 0) + math.prod(
                    np.subtract(piece["stop"], piece["start"])
                )
        for source, _, box, _ in record["pieces"]:
            theirs[source] = theirs.get(source, 0) + math.prod(stop - start for start, stop in box)
        assert ours == theirs or (not ours and list(theirs) == [record["key"]])


def test_statements_that_paddle_refuses(cases, tmp_path):
    path = tmp_path / "wrong.aoa"
    for record in records(cases / "checkpoints/aoa_errors.jsonl"):
        path.write_text("\n".join(record["statements"]))
        source, destination = (
            {name: Key.of(view_of(np.zeros(*form))) for name, form in record[side].items()}
            for side in ("source", "destination")
        )
        with pytest.raises(InputError, match=rf"wrong.aoa, line \d: {record['error']} error"):
            KeyMap(syntax.load(str(path)), False, source, destination)
