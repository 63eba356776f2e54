"""`tensordrift baseline` and `tensordrift prune`."""

from typing import Annotated

from cyclopts import App, Parameter

from tensordrift.cli import options, queries
from tensordrift.reports.console import counted, show, warn

Why = Annotated[str, Parameter(help="The reason, which is kept with your user name and the time.")]

baseline = App(name="baseline", help="Accept a night's dump as its job's golden, revoke that, or list such decisions.")


@baseline.command
def accept(run: str, /, *, why: Why, store: options.Store = None) -> None:
    """Accept an intended change: the job's later nights are compared with this night's dump.

    Parameters
    ----------
    run
        A night's id, the start of one, or a job's name for its latest night.
    """
    from tensordrift.store import baselines, folders

    accepted = baselines.accept(folders.locate(store), run, why)
    show(f"The golden of {accepted.job} is now {accepted.path}, from run {accepted.run_id}. Keep that dump as it is.")


@baseline.command
def revoke(job: str, /, *, why: Why, store: options.Store = None) -> None:
    """Compare a job with the golden in its suite again.

    Parameters
    ----------
    job
        The job's name.
    """
    from tensordrift.store import baselines, folders

    baselines.revoke(folders.locate(store), job, why)
    show(f"The golden of {job} is the one in its suite again.")


@baseline.command(name="list")
def list_decisions(*, as_json: options.Json = False, store: options.Store = None) -> None:
    """List every decision, the latest first. One with no run is a revocation."""
    columns = "job, date_trunc('second', decided_at) AS decided_at, decided_by, why, run_id, path"
    query = f"SELECT {columns} FROM baselines ORDER BY baselines.decided_at DESC"
    queries.sql(query, form="json" if as_json else "table", store=store)


def prune(*, keep_days: float, dry_run: bool = False, store: options.Store = None) -> None:
    """Remove old runs, reports and logs. Baselines, and what a job's next night needs, always stay.

    Parameters
    ----------
    keep_days
        Runs that began more days ago are removed.
    dry_run
        Only list them.
    """
    from tensordrift.reports.html.overview import write_overview
    from tensordrift.reports.html.rendering import OVERVIEW
    from tensordrift.store import documents, folders, pruning, sql

    folder = folders.locate(store)
    run_ids = pruning.prune(folder, keep_days, dry_run=dry_run)
    if not dry_run and documents.read(folder, OVERVIEW):
        write_overview(folder)
    warn(*sql.damage(folder))
    done = "Would remove" if dry_run else "Removed"
    print(*run_ids, f"{done} {counted(len(run_ids), 'run')}.", sep="\n")
