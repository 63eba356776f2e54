"""How a run enters and leaves a store, so that no reader sees a part of it.

On a file system its folder is renamed. S3 cannot rename, so there `runs.parquet` is the marker: it comes last, and it
goes first.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.storage import s3
from tensordrift.storage.records import Stat
from tensordrift.store import documents, folders, mirrors

Files = dict[str, Stat]  # by their names in the store

_RUNS_A_TURN = 20  # a page of a listing has 200 runs, but pages come one at a time, and requests ten or more


def file(run_id: str, table: str) -> str:
    return f"runs/{run_id}/{table}.parquet"


def add(store: Path, run_id: str, staged: Path) -> None:
    if not mirrors.origin(store):
        staged.rename(folders.run_folder(store, run_id))
        return
    others = [name for name in os.listdir(staged) if name != "runs.parquet"]
    for names in (others, ["runs.parquet"]):
        documents.at_once(store, lambda name: documents.write(store, f"runs/{run_id}/{name}", staged / name), names)


def names(store: Path) -> set[str]:
    """Return the names in the folder of runs. Not all need be runs."""
    where = documents.location(store)
    try:
        found = storage.names(f"{where}/runs")
    except (FileNotFoundError, NotADirectoryError):
        found = None
    except OSError as error:
        raise InputError(f"Cannot read {where}/runs: {error.strerror}. Check the store and its permissions.") from error
    if found is None or (not found and mirrors.origin(store)):
        raise InputError(f"There is no store at {where}. Run `tensordrift compare` first, or name one with --store.")
    return {name for name in found if name[0] != "." and name.isprintable()}


def files(store: Path, run_id: str) -> Files:
    """Return a run's files; none if it is gone, or is still being uploaded."""
    found = documents.stats(store, f"runs/{run_id}")
    return {} if mirrors.origin(store) and file(run_id, "runs") not in found else found


def files_of_many(store: Path, run_ids: Collection[str], count: int) -> dict[str, Files]:
    """Return these runs' files, if one listing of all `count` is quicker than one of each; else none."""
    if not (url := mirrors.origin(store)) or len(run_ids) <= 1 + count // _RUNS_A_TURN:
        return {}
    found = _objects(url)
    return {run_id: found[run_id] if file(run_id, "runs") in found[run_id] else {} for run_id in run_ids}


def remove(store: Path, run_ids: Collection[str]) -> list[str]:
    """Return the runs that were removed. Another process may have been first with the others."""
    if mirrors.origin(store):
        found = dict(zip(run_ids, documents.at_once(store, lambda run_id: files(store, run_id), run_ids), strict=True))
        documents.remove(store, *(file(run_id, "runs") for run_id in run_ids))
        documents.remove(store, *(name for of_run in found.values() for name in of_run))
        return [run_id for run_id in run_ids if found[run_id]]
    removed = []
    with folders.staging(store, folders.new_run_id(datetime.now(UTC))) as scratch:
        for run_id in run_ids:
            with documents.if_present():
                folders.run_folder(store, run_id).rename(scratch / run_id)
                removed.append(run_id)
    return removed


def remove_abandoned(store: Path) -> None:
    """Remove from S3 what an upload or a removal that was interrupted left of a run, once that is a week old."""
    long_ago = (datetime.now(UTC) - timedelta(seconds=folders.ABANDONED_SECONDS)).timestamp() * 1e9
    url = mirrors.origin(store)
    for run_id, found in _objects(url).items() if url else ():
        is_old = all(stat.modified < long_ago for stat in found.values())
        if is_old and folders.RUN_ID.fullmatch(run_id) and file(run_id, "runs") not in found:
            documents.remove(store, *found)


def gone(store: Path, run_id: str) -> InputError:
    return InputError(f"Run {run_id} is no longer in {documents.location(store)}. `tensordrift runs` lists the others.")


def _objects(url: str) -> dict[str, Files]:
    found: dict[str, Files] = defaultdict(dict)
    for name, stat in s3.below(f"{url}/runs").items():
        run_id, _, inner = name.partition("/")
        if inner and inner[0] != "." and "/" not in inner:
            found[run_id][f"runs/{name}"] = stat
    return found
