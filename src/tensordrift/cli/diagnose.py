"""`tensordrift judge` and `tensordrift inspect`."""

from pathlib import Path
from typing import Annotated

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present


def judge(
    run: options.Run = None,
    /,
    *,
    config: options.Config = None,
    name: options.Name = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> Exit:
    """Judge a stored run again, with --config laid over its settings. It needs no dumps, and writes a new run."""
    from tensordrift.pipeline.rejudge import rejudge

    return present(rejudge(*options.stored_run(store, run), config, name), as_json)


def inspect(
    name: str,
    /,
    *,
    run: options.Run = None,
    step: int | None = None,
    rank: int | None = None,
    save: Annotated[Path | None, options.Local] = None,
    reproduce: Annotated[Path | None, options.Local] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show one pair: its worst elements, a histogram of its error, and which rows or channels are off.

    Parameters
    ----------
    name
        A tensor or an op. Where several rows have the name, the faulty one is shown, or the furthest off.
    step
        Look in this step.
    rank
        Look in this rank.
    save
        A folder to write both arrays into, as target.npy and golden.npy.
    reproduce
        A folder to write the op's operands into, with a script that shows its own error and needs only NumPy.
    """
    from tensordrift.pipeline.inspection import inspect as inspect_pair
    from tensordrift.reports.inspection import print_inspection
    from tensordrift.reports.rows import strict_json

    inspection = inspect_pair(*options.stored_run(store, run), name, {"step": step, "rank": rank}, save, reproduce)
    if as_json:
        print(strict_json(inspection.as_json()))
    else:
        print_inspection(inspection)
