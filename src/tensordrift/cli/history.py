"""`tensordrift report`, `tensordrift baseline` and `tensordrift prune`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from tensordrift.cli import options, queries

Why = Annotated[str, Parameter(help="The reason, which is kept with your user name and the time.")]

baseline = App(name="baseline", help="Accept a night's dump as its job's golden, revoke that, or list such decisions.")


def report(
    run: str | None = None,
    /,
    *,
    out: Path | None = None,
    form: Annotated[Literal["html", "junit"], Parameter(name="--format")] = "html",
    store: options.Store = None,
) -> None:
    """Write a run's report, as one HTML file that works offline or as JUnit XML, and print its path.

    Parameters
    ----------
    run
        An id, the start of one, or a name. Default: the latest run.
    out
        The file to write. Default: in the store's folder of reports.
    form
        Default: html.
    """
    from tensordrift.reports.html.page import write_page
    from tensordrift.reports.junit import as_junit
    from tensordrift.reports.nights import night_of
    from tensordrift.reports.saving import save, writable_as
    from tensordrift.reports.stored import stored_summary
    from tensordrift.store import folders, sql

    out = out and writable_as(out, [".html", ".htm"] if form == "html" else [".xml"])
    folder = folders.locate(store)
    run_id = sql.resolve_run(folder, run)
    night = night_of(stored_summary(folder, run_id))
    if form == "html":
        print(write_page(night, out))
    else:
        print(save(out or folders.report_file(folder, run_id).with_suffix(".xml"), as_junit([night])))


@baseline.command
def accept(run: str, /, *, why: Why, store: options.Store = None) -> None:
    """Accept an intended change: the job's later nights are compared with this night's dump.

    Parameters
    ----------
    run
        A night's id, the start of one, or a job's name for its latest night.
    """
    from tensordrift.reports.console import show
    from tensordrift.store import baselines, folders

    accepted = baselines.accept(folders.locate(store), run, why)
    show(f"The golden of {accepted.job} is now {accepted.path}, from run {accepted.run_id}. Keep that dump as it is.")


@baseline.command
def revoke(job: str, /, *, why: Why, store: options.Store = None) -> None:
    """Compare a job with the golden in its suite again."""
    from tensordrift.store import baselines, folders

    baselines.revoke(folders.locate(store), job, why)
    print(f"The golden of {job} is the one in its suite again.")


@baseline.command(name="list")
def list_decisions(*, form: queries.Format = "table", store: options.Store = None) -> None:
    """List every decision, the latest first. One with no run is a revocation."""
    columns = "job, date_trunc('second', decided_at) AS decided_at, decided_by, why, run_id, path"
    queries.sql(f"SELECT {columns} FROM baselines ORDER BY baselines.decided_at DESC", form=form, store=store)


def prune(
    *,
    keep_days: float,
    dry_run: bool = False,
    store: options.Store = None,
) -> None:
    """Remove old runs and their reports. Baselines, and what a job's next night needs, always stay.

    Parameters
    ----------
    keep_days
        Runs that began more days ago are removed.
    dry_run
        Only list them.
    """
    from tensordrift.store import folders, pruning

    folder = folders.locate(store)
    run_ids = pruning.expired(folder, keep_days)
    if not dry_run:
        pruning.remove(folder, run_ids)
    done = "Would remove" if dry_run else "Removed"
    print(*run_ids, f"{done} {len(run_ids):,} run{'s' * (len(run_ids) != 1)}.", sep="\n")
