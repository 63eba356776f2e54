"""`tensordrift nightly` and `tensordrift serve`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter, validators

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.running import running
from tensordrift.errors import InputError
from tensordrift.paths import output_file
from tensordrift.reports.console import show, warn

if TYPE_CHECKING:
    from tensordrift.reports.nights import Night

_EXITS = {"bug": Exit.BUG, "fail": Exit.FAIL, "error": Exit.CANNOT_RUN, "pass": Exit.PASS}


def nightly(
    suite: Path,
    /,
    *,
    job: list[str] | None = None,
    again: bool = False,
    bisect: bool = False,
    junit: Path | None = None,
    dask: options.Dask = None,
    store: options.Store = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
) -> Exit:
    """Make or find each job's dump, compare it with its golden, write the reports, and tell people what has changed.

    Parameters
    ----------
    suite
        A YAML file that lists the jobs.
    job
        Only this job. May be repeated.
    again
        Take each job's newest dump even if an earlier night has, as after a change of settings. No command is run.
    bisect
        Test the code that is checked out, for `git bisect run`: run one job's command and compare, but record no
        night and notify nobody. Exits with 0 for a pass, 1 for a fault, and otherwise 125, which skips the commit.
    junit
        Also write the outcomes to this file, as JUnit XML.
    """
    from tensordrift.pipeline.nightly.jobs import run_suite
    from tensordrift.pipeline.nightly.suite import Suite
    from tensordrift.store import documents, folders

    if bisect:
        return _bisect(suite, job, again, store, dask, junit, as_json)
    junit = junit and output_file(junit, [".xml"])
    loaded = Suite(suite)
    loaded.chosen(job)  # an unknown job is refused before a server starts
    request = str(loaded.path), documents.location(folders.locate(store)), job, again, dask
    with running("nightly", run_suite, *request, direct=direct) as nights:
        return _present(nights, junit, as_json)


def serve(
    suite: Path,
    /,
    *,
    cron: str = "0 2 * * *",
    timezone: str = "UTC",
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 4200,
    dask: options.Dask = None,
    store: options.Store = None,
) -> None:
    """Run a suite on a schedule, with Prefect's server, its UI and the reports, until interrupted.

    Parameters
    ----------
    suite
        A YAML file that lists the jobs. It is read again every night.
    cron
        When to run. Default: "0 2 * * *", two in the morning.
    timezone
        Of the schedule, such as Asia/Shanghai. Default: UTC.
    host
        The address to listen on. Default: 127.0.0.1, which only this machine reaches.
    port
        Default: 4200.
    """
    from tensordrift.flows.server.serving import serve_suite
    from tensordrift.pipeline.nightly.suite import Suite
    from tensordrift.store import documents, folders

    parameters = {"suite": str(Suite(suite).path), "store": documents.location(folders.locate(store)), "dask": dask}
    serve_suite(parameters, cron, timezone, host, port)


def _bisect(
    suite: Path, jobs: list[str] | None, again: bool, store: Any, dask: str | None, junit: Path | None, as_json: bool
) -> Exit:
    from tensordrift.pipeline.nightly.bisect import try_commit
    from tensordrift.pipeline.nightly.suite import Suite
    from tensordrift.pipeline.nightly.tonight import Tonight
    from tensordrift.store import folders

    try:
        junit, loaded = junit and output_file(junit, [".xml"]), Suite(suite)
        if len(chosen := loaded.chosen(jobs)) > 1 or again:
            raise InputError("--bisect runs the command of one job. Name it with --job, and leave out --again.")
        night = try_commit(Tonight(loaded, chosen[0].name, folders.locate(store), dask=dask))
        code = _present([night], junit, as_json)
    except InputError as error:  # git would take our usual 2 for a bad commit
        warn(str(error))
        return Exit.STOP_BISECTING
    return code if code in (Exit.PASS, Exit.FAIL) else Exit.SKIP_COMMIT


def _present(nights: list["Night"], junit: Path | None, as_json: bool) -> Exit:
    from tensordrift.reports import nights as words
    from tensordrift.reports.junit import as_junit
    from tensordrift.reports.saving import save

    if junit:
        save(junit, as_junit(nights))
    outcome = words.gravest(nights)
    if as_json:
        print(json.dumps({"outcome": outcome, "jobs": [night.as_json() for night in nights]}), flush=True)
    else:
        for night in nights:
            words.print_night(night)
        show(words.tally(nights))
        if overview := nights[-1].links.get("Overview") or nights[-1].overview:
            show(f"Every job by night: {overview}")
    warn(*(f"{night.job}: {warning}" for night in nights for warning in night.warnings))
    return _EXITS.get(outcome, Exit.INCOMPLETE)
