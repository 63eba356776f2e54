"""`tensordrift merge`: import, join, then put the ranks side by side."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.files import StrPath
from tensordrift.paths import existing, location, output_file
from tensordrift.pipeline.merge import hosts, importing
from tensordrift.pipeline.merge.hosts import StoredRun
from tensordrift.pipeline.merge.selection import Selection, is_merge_file, read_merge_file
from tensordrift.reports import ranks
from tensordrift.reports.stored import brief_summary
from tensordrift.reports.summary import Summary
from tensordrift.settings import load_settings
from tensordrift.store import folders, sql
from tensordrift.store.side_by_side import SideBySide, side_by_side
from tensordrift.yaml_files import read_yaml


@dataclass(frozen=True)
class MergeRequest:
    sources: tuple[StoredRun | str, ...]  # runs, and paths of msprobe's results
    store: Path
    selection: Selection
    config: str | None  # the file that was given: msprobe's selection, or settings
    out: Path | None

    @classmethod
    def of(
        cls,
        sources: Sequence[str],
        *,
        store: StrPath | None = None,
        ops: Sequence[str] | None = None,
        metrics: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
        config: StrPath | None = None,
        out: StrPath | None = None,
    ) -> "MergeRequest":
        folder, path = folders.locate(store), config and existing(config, "file of --config", "a YAML file")
        file = read_merge_file(path) if path and is_merge_file(read_yaml(path)) else None
        request = cls(
            tuple(dict.fromkeys(_source(source, folder) for source in sources or ["latest"])),
            folder,
            Selection(ops or (), metrics or (), steps or (), file),
            path or None,
            None if out is None else output_file(out, ranks.SUFFIXES),
        )
        load_settings(request.settings)
        return request

    @property
    def settings(self) -> str | None:
        return None if self.selection.file else self.config


@dataclass(frozen=True)
class Merged:
    summary: Summary
    view: SideBySide
    idle: list[str]  # patterns that select nothing


def import_source(request: MergeRequest, path: str, flow_run_id: str | None = None) -> StoredRun:
    run_id = importing.import_results(path, request.store, load_settings(request.settings), flow_run_id)
    return StoredRun(request.store, run_id)


def join(request: MergeRequest, runs: Sequence[StoredRun], flow_run_id: str | None = None) -> StoredRun:
    return StoredRun(request.store, hosts.join_hosts(runs, request.store, request.settings, flow_run_id))


def arrange(request: MergeRequest, run: StoredRun) -> Merged:
    selection = request.selection
    view = side_by_side(*run, selection)
    if not view.keys:
        raise InputError(f"No tensor of run {run.run_id} is selected. Change --op, --step or the file's `api`.")
    if request.out:
        ranks.write_ranks(view, request.out)
    return Merged(brief_summary(*run), view, selection.idle([key.name for key in view.keys]))


def merge(request: MergeRequest) -> Merged:
    """Return the ranks side by side, with no orchestrator. It takes the steps of flows/merge.py."""
    runs = [source if isinstance(source, StoredRun) else import_source(request, source) for source in request.sources]
    return arrange(request, join(request, runs) if len(runs) > 1 else runs[0])


def _source(given: str, store: Path) -> StoredRun | str:
    """Return the run that an id, a name, a store or a run's folder gives; or the path of msprobe's results."""
    if storage.is_remote(url := location(given)):
        above, _, run_id = url.rpartition("/runs/")
        is_run = storage.is_file(f"{url}/runs.parquet")
        other = folders.locate(above if is_run else url)
        return StoredRun(other, sql.resolve_run(other, run_id if is_run else None))
    path = Path(url)
    if (path / "runs.parquet").is_file():
        if path.parent.name != "runs":
            raise InputError(f"{path} is a run outside of a store. Move it into a store's folder `runs`.")
        return StoredRun(path.parents[1], sql.resolve_run(path.parents[1], path.name))
    if (path / "runs").is_dir():
        return StoredRun(path, sql.resolve_run(path, None))
    if given and path.exists():
        return str(path)
    if os.sep in given or not given:
        return existing(given, "folder", "a run, or a folder of msprobe's results")
    return StoredRun(store, sql.resolve_run(store, given))
