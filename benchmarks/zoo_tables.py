"""The zoo's measurements, kept so that the judge can be scored in seconds and without the dumps.

`python -m benchmarks.zoo_tables` writes them anew. That is needed only when the zoo or a measurement changes. With the
name of a module of the zoo, such as `batching`, it keeps the tables of the pairs that are not on disk.
"""

import json
import lzma
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import tensordrift
from benchmarks.score import IN_PROCESS, ZOO, Answer, Pair, make_zoo, outcome, pool
from benchmarks.timing import ROOT
from tensordrift.columns import among, text
from tensordrift.diagnosis.allowances import ALLOWANCES
from tensordrift.diagnosis.judge import judge
from tensordrift.diagnosis.tolerance import Allowance
from tensordrift.settings import load_settings
from tensordrift.store import arrow, parquet, schema
from tensordrift.vocabulary import JUDGED

FOLDER = ROOT / "tests/samples/zoo"

# What the judge writes, and the columns that it does not read.
_DROPPED = """
run_id reason failed_check allowance limit_rel_l2 source placement golden_step golden_rank overflow worst_index
cosine max_rel_err mean_rel_err sum_rel_err within_1e3 within_5e3 n_masked target_std golden_std local_ratio local_cause
"""
# The judge tells tensors apart by these, and tells their dtype from them. The other numbers keep four digits.
_FLOAT32 = ("target_min", "target_max", "target_mean", "target_norm")
_FLOAT32 += ("golden_min", "golden_max", "golden_mean", "golden_norm")


def read() -> Iterator[tuple[Pair, pa.Table]]:
    """Yield each pair's entry, with its known answer, and its `tensors` table."""
    rows, start = pa.ipc.open_stream(lzma.decompress((FOLDER / "tensors.arrows.xz").read_bytes())).read_all(), 0
    wide = {name: rows[name].cast(pa.float64()) for name in rows.column_names if schema.TENSORS[name] == schema.FLOAT}
    rows = arrow.completed(schema.TENSORS, arrow.with_columns(rows, wide))
    for pair in json.loads((FOLDER / "pairs.json").read_text()):
        yield pair, rows.slice(start, pair["rows"])
        start += pair["rows"]


def judged(pair: Pair, tensors: pa.Table, allowances: Sequence[Allowance] = ALLOWANCES) -> str:
    """Return the pair's outcome, such as "right" or "false alarm", under the default settings."""
    found = judge(tensors, load_settings().rules, allowances)
    if found.faults:
        return outcome(pair, Answer("fail", found.faults[0].step, found.faults[0].op))
    return outcome(pair, Answer("incomplete" if found.problems else "pass"))


def write(tables: Sequence[tuple[Pair, pa.Table]]) -> None:
    rows = pa.concat_tables(table.drop_columns(_DROPPED.split()) for _, table in tables).combine_chunks()
    cut = {"status": pc.if_else(among(rows["status"], *JUDGED), text(None), rows["status"])}
    cut |= {name: _narrowed(rows[name], name) for name in rows.column_names if schema.TENSORS[name] == schema.FLOAT}
    rows, stream = arrow.with_columns(rows, cut), pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, rows.schema) as writer:
        writer.write_table(rows)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "tensors.arrows.xz").write_bytes(lzma.compress(stream.getvalue(), preset=9))
    entries = [_entry(pair) | {"rows": len(table)} for pair, table in tables]
    (FOLDER / "pairs.json").write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


def _narrowed(column: pa.ChunkedArray, name: str) -> pa.Array:
    values = column if name in _FLOAT32 else [each and float(f"{each:.4g}") for each in column.to_pylist()]
    return pa.array(values, pa.float64()).cast(pa.float32(), safe=False)


def _entry(pair: Pair) -> Pair:
    fault = pair["fault"] and {key: pair["fault"][key] for key in ("kind", "step", "accept")}
    return {"name": pair["name"], "split": pair["split"], "fault": fault}


def _measured(pair: Pair) -> pa.Table:
    with tempfile.TemporaryDirectory() as store:
        shards = ZOO / pair["shards"] if "shards" in pair else None
        result = tensordrift.compare(
            ZOO / pair["target"], ZOO / pair["golden"], shards=shards, config=IN_PROCESS, store=store
        )
        return parquet.read(Path(store), result.run_id, "tensors")


if __name__ == "__main__":
    pairs = make_zoo(sys.argv[1:]) if sys.argv[1:] else make_zoo()
    tables = {pair["name"]: (pair, table) for pair, table in (read() if sys.argv[1:] else ())}
    with pool() as processes:
        tables |= {pair["name"]: (pair, t) for pair, t in zip(pairs, processes.map(_measured, pairs, 1), strict=True)}
    write([(pair, arrow.completed(schema.TENSORS, table)) for _, (pair, table) in sorted(tables.items())])
