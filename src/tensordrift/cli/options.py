"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from tensordrift.errors import InputError
from tensordrift.paths import absolute, existing


def _settings_file(_type: object, path: Path | None) -> None:
    if path is not None:
        existing(path, "file of --config", "a YAML file of settings")


def _no_url(_type: object, path: Path | None) -> None:
    absolute(path or ".")


Local = Parameter(validator=_no_url)  # for a file that cannot be in S3
Run = Annotated[str | None, Parameter(help="An id, the start of one, or a name. Default: the latest run.")]
Store = Annotated[Path | None, Parameter(help="A folder or s3://. Default: $TENSORDRIFT_STORE, or ./data/store.")]
Json = Annotated[bool, Parameter(name="--json", help="Print JSON, and nothing else, on standard output.")]
Direct = Annotated[bool, Parameter(help="Run without Prefect: the same stages, and a quicker start.")]
Dask = Annotated[str | None, Parameter(help="The address of a Dask scheduler whose workers share our file system.")]
Config = Annotated[Path | None, Parameter(help="A YAML file of settings.", validator=_settings_file)]
Steps = Annotated[list[int] | None, Parameter(name="--step", consume_multiple=1, help="Only these steps.")]
Ranks = Annotated[list[int] | None, Parameter(name="--rank", consume_multiple=1, help="Only these ranks.")]
Name = Annotated[str | None, Parameter(help="A name to store with the run.")]
Labels = Annotated[list[str] | None, Parameter(name="--label", help="KEY=VALUE for the run. May be repeated.")]
Plugins = Annotated[list[Path] | None, Parameter(name="--plugin")]


def parse_labels(labels: list[str] | None) -> dict[str, str]:
    for label in labels or []:
        if label.find("=") < 1:
            raise InputError(f"--label {label!r} has no {'key' if '=' in label else 'value'}. Write it as KEY=VALUE.")
    return dict(label.split("=", 1) for label in labels or [])


def stored_run(store: Path | None, run: str | None) -> tuple[Path, str]:
    """The store's folder, and the run's id."""
    from tensordrift.store import folders, sql

    folder = folders.locate(store)
    return folder, sql.resolve_run(folder, run)
