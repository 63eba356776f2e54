"""`tensordrift check`."""

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present
from tensordrift.cli.running import running


def check(
    dump: str,
    /,
    *,
    steps: options.Steps = None,
    ranks: options.Ranks = None,
    config: options.Config = None,
    name: options.Name = None,
    labels: options.Labels = None,
    store: options.Store = None,
    direct: options.Direct = False,
    dask: options.Dask = None,
    as_json: options.Json = False,
) -> Exit:
    """Check one dump with no golden: its ops against their formulas, and where its first NaN or Inf arises.

    Parameters
    ----------
    dump
        A dump's folder, a step, a rank or one file.
    """
    from tensordrift.pipeline import check as pipeline
    from tensordrift.settings import with_flags

    shared = {"store": store, "config": with_flags(config, dask), "name": name, "labels": options.parse_labels(labels)}
    with running("check", pipeline.check, pipeline.request_of(dump, steps, ranks, **shared), direct=direct) as summary:
        return present(summary, as_json)
