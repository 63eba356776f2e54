"""A store of many runs: two real nights of a tiny model, copied for ten jobs with new ids and times."""

import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.timing import TENSORDRIFT
from tensordrift.store import arrow, folders
from tests.nightly.sites import SECOND, Site

JOBS = 10


def write_store(site: Site, store: Path, count: int) -> None:
    """Write `count` nights, a day apart for each job and a fifth of them failing, and an empty file for each report."""
    templates = [_night(site, store.with_name("template"), scale) for scale in (None, {SECOND: 2})]
    (store / "reports").mkdir(parents=True)
    for number in range(count):
        age, job = divmod(number, JOBS)
        old_id, run, others = templates[(age + job) % 10 >= 8]
        started_at = datetime.now(UTC) - timedelta(days=age, minutes=job + 1)
        run_id = folders.new_run_id(started_at)
        (folder := folders.run_folder(store, run_id)).mkdir(parents=True)
        own = {"run_id": run_id, "name": f"job{job}", "started_at": started_at}
        columns = {name: pa.array([value], run[name].type) for name, value in own.items()}
        pq.write_table(arrow.with_columns(run, columns), folder / "runs.parquet")
        for name, content in others.items():
            (folder / name).write_bytes(content.replace(old_id.encode(), run_id.encode()))
        (store / "reports" / f"{run_id}.html").touch()


def _night(site: Site, store: Path, scale: dict[str, int] | None) -> tuple[str, pa.Table, dict[str, bytes]]:
    """Return a night's id, its row, and its other tables, not compressed so that the id can be replaced in them."""
    site.dump(scale)
    subprocess.run([*TENSORDRIFT, "nightly", site.suite, "--direct", "--store", store], capture_output=True)
    [folder] = store.glob("runs/*")
    tables, others = {path.name: pq.read_table(path) for path in folder.glob("*.parquet")}, {}
    run = tables.pop("runs.parquet")
    for name, table in tables.items():
        pq.write_table(table, content := BytesIO(), compression="none", store_schema=False)
        others[name] = content.getvalue()
    shutil.rmtree(store)
    return folder.name, run, others
