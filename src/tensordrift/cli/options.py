"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tensordrift.cli.exits import Exit
from tensordrift.errors import InputError

if TYPE_CHECKING:
    from tensordrift.reports.summary import Summary

Store = Annotated[Path | None, Parameter(help="The result store. Default: $TENSORDRIFT_STORE, or ./data/store.")]
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object, and nothing else, on standard output.")]
Direct = Annotated[bool, Parameter(help="Run without Prefect: the same stages, and a quicker start.")]
Dask = Annotated[str | None, Parameter(help="The address of a Dask scheduler whose workers share our file system.")]
Config = Annotated[Path | None, Parameter(help="A YAML file of settings.")]
Steps = Annotated[list[int] | None, Parameter(consume_multiple=True, help="Only these steps.")]
Ranks = Annotated[list[int] | None, Parameter(consume_multiple=True, help="Only these ranks.")]
Name = Annotated[str | None, Parameter(help="A name to store with the run.")]
Labels = Annotated[list[str] | None, Parameter(help="KEY=VALUE to store with the run. May be repeated.")]


def parse_labels(labels: list[str] | None) -> dict[str, str]:
    for label in labels or []:
        if "=" not in label:
            raise InputError(f"--label {label!r} has no value. Write it as KEY=VALUE.")
    return dict(label.split("=", 1) for label in labels or [])


def present(summary: "Summary", as_json: bool) -> Exit:
    """Print a run's summary, and give the exit code of its verdict."""
    import json
    import sys

    from tensordrift.reports.console import printable
    from tensordrift.reports.terminal import print_summary

    if as_json:
        print(json.dumps(summary.as_json()), flush=True)
        for problem in summary.problems:
            print(printable(problem), file=sys.stderr)
    else:
        print_summary(summary)
    return Exit.of(summary.verdict)
