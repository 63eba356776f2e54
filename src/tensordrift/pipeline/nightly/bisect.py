"""One step of `git bisect run`: a job's command and comparison, which leave the job's history as it is."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.pipeline.nightly.jobs import compare_night, night_of_error
from tensordrift.pipeline.nightly.request import find_dump
from tensordrift.pipeline.nightly.tonight import Tonight, run_command
from tensordrift.reports.nights import Night, night_of
from tensordrift.storage import s3
from tensordrift.store import folders


def try_commit(tonight: Tonight) -> Night:
    """Return the outcome for the code that is checked out. It is stored as a comparison, and its dump is removed."""
    if not tonight.job.command:
        raise InputError(f"{tonight.suite.path}: the job {tonight.job.name} has no command, which --bisect needs.")
    try:
        # A hidden folder, so that no job takes it for a night's dump.
        run_command(tonight, f".bisect-{folders.new_run_id(tonight.started_at)}")
        request, commit = find_dump(tonight), tonight.commit or tonight.checked_out
        labels = request.labels | ({"commit": commit} if commit else {})
        request = replace(request, kind="compare", name=f"{request.name}-bisect", labels=labels)
        return night_of(compare_night(tonight, request))
    except Exception as error:
        return night_of_error(tonight, error)
    finally:
        if tonight.dump:
            _remove(tonight.dump)


def _remove(dump: str) -> None:
    """Remove a folder or an archive that the command has written."""
    if storage.is_remote(dump):
        folder, name = os.path.split(dump)
        s3.delete(folder, [name, *(f"{name}/{inner}" for inner in s3.below(dump))])
    elif os.path.isdir(dump):
        shutil.rmtree(dump, ignore_errors=True)
    else:
        Path(dump).unlink(missing_ok=True)
