"""`tensordrift compare` and `tensordrift demo`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from tensordrift import startup
from tensordrift.cli import options
from tensordrift.cli.exits import Exit

if TYPE_CHECKING:
    from tensordrift.pipeline.request import Request
    from tensordrift.reports.summary import Summary

_DEMO = """\
A small GPT-2 with its MLPs sharded over 4 ranks, dumped by msprobe: bfloat16 against float32.
One rank scales its shard of a weight by 2, and an all-reduce spreads the error to the others.
"""


def compare(
    target: str,
    golden: str,
    /,
    *,
    step: options.Steps = None,
    rank: options.Ranks = None,
    mapping: list[Path] | None = None,
    noise_run: Path | None = None,
    config: options.Config = None,
    name: options.Name = None,
    label: options.Labels = None,
    store: options.Store = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
) -> Exit:
    """Compare two dumps, and name the first faulty op.

    Parameters
    ----------
    target
        The run under test: a dump's folder, a step, a rank or one file.
    golden
        The trusted run.
    mapping
        A YAML file that says which names go together: ours, or one of msprobe's. May be repeated.
    noise_run
        A dump of the golden's code in the target's precision, which measures the noise.
    """
    from tensordrift.pipeline.request import Request

    labels = options.parse_labels(label)
    request = Request.of(
        target,
        golden,
        store=store,
        steps=step,
        ranks=rank,
        mapping=mapping,
        noise_run=noise_run,
        config=config,
        name=name,
        labels=labels,
    )
    with _comparison(request, direct) as summary:
        return options.present(summary, as_json)


def demo(*, store: options.Store = None, direct: options.Direct = False, as_json: options.Json = False) -> Exit:
    """Compare a small sample that has a fault. Exits 0 once the fault is shown."""
    from tensordrift import sample
    from tensordrift.pipeline.request import Request

    folder = Path(sample.__file__).resolve().parent
    print(_DEMO, file=sys.stderr)
    with _comparison(Request.of(folder / "target", folder / "golden", store=store, name="demo"), direct) as summary:
        options.present(summary, as_json)
    fault = summary.first_fault
    return Exit.PASS if fault and (fault.rank, fault.op) == sample.PLANTED_FAULT else Exit.BUG


@contextmanager
def _comparison(request: "Request", direct: bool) -> Iterator["Summary"]:
    """The summary is handed over first; a private server then takes a moment to record the last states."""
    startup.spare_pandas()
    if direct:
        from tensordrift.pipeline.direct import compare as compare_directly

        yield compare_directly(request, show_progress=True)
    else:
        from tensordrift.flows.server import prefect_server

        with prefect_server():
            from tensordrift.flows.compare import run_request

            yield run_request(request)
