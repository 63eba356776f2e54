"""A job's night under way: making its dump, and learning its commit."""

import json
import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from pydantic import TypeAdapter

from tensordrift import storage
from tensordrift.errors import InputError, NoNewDumpError
from tensordrift.paths import make_folder
from tensordrift.pipeline.nightly import shell
from tensordrift.pipeline.nightly.suite import Suite
from tensordrift.store import documents, folders

_COMMIT_SECONDS = 60
_LAST_LINES, _LAST_BYTES = 20, 4000
_OF_DUMP = ("dump", "commit", "checked_out", "log")


class Tonight:
    """What the steps of a job's night share. Not a dataclass, so that Prefect does not walk through it for futures."""

    def __init__(self, suite: Suite, name: str, store: Path, again: bool = False, dask: str | None = None) -> None:
        self.suite, [self.job], self.store, self.again, self.dask = suite, suite.chosen([name]), store, again, dask
        self.reports_url = suite.reports_url
        self.started_at = datetime.now(UTC)
        self.dump: str | None = None  # that the job's command made
        self.commit = self.job.labels.get("commit")  # as the job gives it
        self.checked_out: str | None = None  # the commit of the suite's folder, once the command has run
        self.log: str | None = None  # the command's, as a name in the store
        self.last_lines: list[str] = []  # of that log
        self.warnings: list[str] = []

    @property
    def makes_dump(self) -> bool:
        return bool(self.job.command) and not self.again


def make_dump(tonight: Tonight) -> None:
    """Run the job's command in a new folder of its `target`, keep its log, and note the dump for `--again`."""
    name = folders.new_run_id(tonight.started_at)
    tonight.log = f"reports/logs/{name}.log"
    run_command(tonight, name)
    documents.write(tonight.store, _made(tonight), json.dumps({key: getattr(tonight, key) for key in _OF_DUMP}))


def run_command(tonight: Tonight, name: str) -> None:
    """Run the job's command, with `name` for the * of its `target`. Raises InputError if it fails."""
    job, suite = tonight.job, tonight.suite
    assert job.command
    tonight.dump = dump = suite.resolve(job.target.replace("*", name))
    if not storage.is_remote(dump):
        make_folder(os.path.dirname(dump) if storage.is_archive_name(dump) else dump)
    with documents.growing(tonight.store, tonight.log) if tonight.log else tempfile.TemporaryFile() as log:
        failure = shell.run(job.command, suite.path.parent, _values(tonight, dump), job.timeout_minutes * 60, log, log)
        tonight.last_lines = _last_lines(log)
    # Only now, as the command may have checked the code out.
    tonight.checked_out, _ = _ask(tonight, "git rev-parse HEAD", dump)
    ask_commit(tonight, dump)
    if failure:
        advice = " Raise `timeout_minutes` if it needs longer." if "limit" in failure else ""
        raise InputError(f"The job's command {failure}.{advice}")


def recall_dump(tonight: Tonight) -> None:
    """Take the dump of the last command that succeeded, with its commit and its log."""
    made = documents.read(tonight.store, _made(tonight))
    if not made:
        raise NoNewDumpError("The job's command has not made a dump yet. Leave out --again.")
    try:
        noted = TypeAdapter(dict[str, str | None]).validate_python(json.loads(made))
        tonight.dump, tonight.commit, tonight.checked_out, tonight.log = (noted[key] for key in _OF_DUMP)
    except (ValueError, KeyError) as error:
        where = documents.location(tonight.store, _made(tonight))
        raise InputError(f"{where}, which names the job's last dump, is damaged. Leave out --again.") from error


def ask_commit(tonight: Tonight, dump: str) -> None:
    """Note the commit that the job's `commit_command` prints. If it fails, the night goes on with a warning."""
    if tonight.job.commit_command:
        commit, trouble = _ask(tonight, tonight.job.commit_command, dump)
        tonight.commit = commit or tonight.commit
        if not commit:
            tonight.warnings.append(f"Its commit_command {trouble}")


def _ask(tonight: Tonight, command: str, dump: str) -> tuple[str | None, str]:
    """Return the last line that a command prints; or None, and what went wrong."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        failure = shell.run(command, tonight.suite.path.parent, _values(tonight, dump), _COMMIT_SECONDS, out, errors)
        if not failure and (lines := _last_lines(out)):
            return lines[-1].strip().removeprefix("\ufeff"), ""
        return None, ": ".join([failure or "printed nothing", *_last_lines(errors)[-1:]])


def _values(tonight: Tonight, dump: str) -> dict[str, str]:
    return {"TENSORDRIFT_DUMP": dump, "TENSORDRIFT_JOB": tonight.job.name}


def _made(tonight: Tonight) -> str:
    return f"jobs/{tonight.job.name}/made.json"


def _last_lines(log: IO[bytes]) -> list[str]:
    log.seek(max(log.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
    return [line for line in log.read().decode(errors="replace").splitlines() if line.strip()][-_LAST_LINES:]
