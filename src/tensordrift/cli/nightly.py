"""`tensordrift nightly` and `tensordrift serve`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.running import running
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
    junit: Path | None = None,
    dask: options.Dask = None,
    store: options.Store = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
) -> Exit:
    """Compare each job's newest dump with its golden, write the reports, and tell people what has changed.

    Parameters
    ----------
    suite
        A YAML file that lists the jobs.
    job
        Only this job. May be repeated.
    again
        Take each job's newest dump even if an earlier night has, as after a change of settings.
    junit
        Also write the outcomes to this file, as JUnit XML.
    """
    from tensordrift.pipeline.nightly.jobs import run_suite
    from tensordrift.pipeline.nightly.suite import Suite
    from tensordrift.store import folders

    junit = junit and output_file(junit, [".xml"])
    loaded = Suite(suite)
    loaded.chosen(job)  # an unknown job is refused before a server starts
    request = str(loaded.path), str(folders.locate(store)), job, again, dask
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
    """Run a suite on a schedule, with Prefect's server and UI, until interrupted.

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
    from tensordrift.store import folders

    parameters = {"suite": str(Suite(suite).path), "store": str(folders.locate(store)), "dask": dask}
    serve_suite(parameters, cron, timezone, host, port)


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
    warn(*(f"{night.job}: {warning}" for night in nights for warning in night.warnings))
    return _EXITS.get(outcome, Exit.INCOMPLETE)
