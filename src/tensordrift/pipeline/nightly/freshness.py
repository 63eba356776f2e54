"""Telling tonight's tensors from those of an earlier night, whatever has become of the marker or the logs beside them.

Values cannot tell, as a deterministic job writes the same ones every night. So each file of results gets a mark: the id
of its capture, which a copy keeps, or else its name, size and time of writing.
"""

import hashlib
import os
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError, NoNewDumpError, UnreadableError
from tensordrift.files import read_json_start
from tensordrift.formats.order import words
from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.nightly.dumps import as_time
from tensordrift.pipeline.nightly.tonight import Tonight
from tensordrift.pipeline.run import Run
from tensordrift.reports.console import counted
from tensordrift.runtime.plans import Plan
from tensordrift.stamps import Stamp
from tensordrift.storage.blocks import HEAD
from tensordrift.store import documents, listings, parquet, trends
from tensordrift.vocabulary import Role

_MARKS = "dump_marks.txt"  # in a night's folder
_BLANK_SECONDS = 12 * 366 * 86400  # some archives and builds set every time to 1970 or 1980


def check(run: Run, tonight: Tonight, rank_steps: Sequence[RankStep], plans: Sequence[Plan]) -> str:
    """Return the fingerprint of the dump's results. Raises if an earlier night took all of them.

    If the last night took some of them, as when one rank did not overwrite its files, the run cannot pass.
    """
    dump = run.request.target
    whole = storage.archive_of(dump) or (storage.is_file(dump) and dump)
    files = {whole or f"{dump}/{name}": stamp for name, stamp in listings.listing(dump).items()}
    marks = _marks(dump, _results(run, files, rank_steps, plans), files)
    text = "\n".join(sorted(set(marks.values())))
    (parquet.staged(run.scratch) / _MARKS).write_text(text)
    fingerprint = _digest(text)
    store, job = run.request.store, tonight.job
    if tonight.again or not (nights := trends.dumps_taken(store, job.name, tonight.suite.resolve(job.golden))):
        return fingerprint
    for night in nights:
        if not night["dump_finished_at"]:  # its tables are damaged, but its marks may be whole
            night["tensors_fingerprint"] = _digest("\n".join(sorted(_marks_of(store, night["run_id"]))))
    last = next((night for night in nights if night["tensors_fingerprint"] == fingerprint), nights[0])
    if last["tensors_fingerprint"]:
        is_same = last["tensors_fingerprint"] == fingerprint
        taken = set(marks.values()) if is_same else _marks_of(store, last["run_id"])
        old = [name for name, mark in marks.items() if mark in taken]
    else:  # a night of the first release has no marks
        earlier = (
            name for name in marks if name in files and as_time(files[name].modified) <= last["dump_finished_at"]
        )
        old = list(earlier) if last["target"] == dump else []
    if len(old) == len(marks):
        raise (InputError if tonight.job.command else NoNewDumpError)(
            f"The tensors in {dump} have not been written again since run {last['run_id']} took them "
            f"({last['verdict']})."
        )
    if old:
        run.problems.append(
            f"{counted(len(old), 'file')} of results, such as {old[0]}, had been there for run "
            f"{last['run_id']} already. Write the whole dump anew, or leave out with `ignore` what is not a result."
        )
    return fingerprint


def _results(run: Run, files: Collection[str], rank_steps: Sequence[RankStep], plans: Sequence[Plan]) -> list[str]:
    """Return the files behind the compared results; for a dump of statistics, its manifests; or else every file."""
    read = chain.from_iterable(run.workers.call(_files_of_results, plan) for plan in plans if plan.place)
    parts = [each.target.path for each in rank_steps if each.target and not each.is_noise]
    manifests = [path + name for path in parts for name in ("", "/dump.json", "/capture.json")]

    def listed(paths: Iterable[str]) -> list[str]:
        return sorted(path for path in paths if path in files or (_is_member(path) and storage.is_file(path)))

    return listed(set(read)) or listed(manifests) or sorted(files)


def _files_of_results(plan: Plan) -> set[str]:
    """Return the target's files of compared outputs and gradients. Inputs and weights may stay from night to night."""
    rows = plan.rows().tables["tensors"].select(["role", "name", "golden_name", "dtype"]).to_pydict()
    chosen = [
        row
        for row, (role, name, partner, dtype) in enumerate(zip(*rows.values(), strict=True))
        if partner and role in (Role.OUTPUT, Role.GRADIENT) and "float" in (dtype or "") and not _may_be_given(name)
    ]
    return {path for job in plan.jobs(chosen) for path in job.target.paths()}


def _may_be_given(name: str) -> bool:
    """Return whether a name is that of an input or a weight. Loose files have nothing else to tell them by."""
    return "input" in name.lower() or words.content(words.spelled(name)) is words.Content.STATE


def _marks(dump: str, paths: Sequence[str], files: Mapping[str, Stamp]) -> dict[str, str]:
    @cache
    def capture_id(folder: str) -> object:
        with suppress(UnreadableError, AttributeError):
            return read_json_start(f"{folder}/capture.json", "ops").get("id")
        return None

    def written(path: str) -> tuple[object, ...]:
        if path not in files:
            return _of_member(path) or written(next(iter(files)))
        if (stamp := files[path]).etag:  # S3 counts whole seconds, in which two dumps may fall
            return dump, stamp.etag, stamp.modified
        return stamp.size, stamp.modified if stamp.modified > _BLANK_SECONDS * 10**9 else stamp.changed

    root = storage.packed_folder(dump)  # what the dump itself is named does not count
    return {
        path: _digest(ascii((path.removeprefix(root), capture_id(os.path.dirname(path)) or written(path))))
        for path in storage.ahead(paths, lambda path: storage.head(path) if path not in files else ())
    }


def _is_member(path: str) -> bool:
    source = storage.source_of(path)
    return bool(source and source.archive(path))


def _of_member(path: str) -> tuple[object, ...] | None:
    """Return what tells a file in an archive from another, if it has a time. That is coarse: its start counts too."""
    source = storage.source_of(path)
    assert source
    place = source.place(path)
    return (
        (place.size, place.written, zlib.crc32(source.read(place, 0, HEAD))) if place.written > _BLANK_SECONDS else None
    )


def _marks_of(store: Path, run_id: str) -> set[str]:
    with suppress(PermissionError):  # the run is named as damaged
        return set((documents.read(store, f"runs/{run_id}/{_MARKS}") or b"").decode(errors="replace").split())
    return set()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
