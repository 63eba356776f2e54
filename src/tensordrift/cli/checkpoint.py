"""`tensordrift checkpoint`."""

from pathlib import Path

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present
from tensordrift.cli.running import running


def checkpoint(
    target: str,
    golden: str,
    /,
    *,
    mapping: list[str] | None = None,
    aoa: Path | None = None,
    aoa_reverse: bool = False,
    keys_only: bool = False,
    config: options.Config = None,
    name: options.Name = None,
    labels: options.Labels = None,
    store: options.Store = None,
    direct: options.Direct = False,
    dask: options.Dask = None,
    as_json: options.Json = False,
) -> Exit:
    """Check the keys and the weights of a checkpoint against another, across frameworks and shardings.

    Parameters
    ----------
    target
        The checkpoint under test, a folder or a file: Paddle's, PyTorch's, safetensors or GGUF.
    golden
        The trusted checkpoint, in any of those formats.
    mapping
        A YAML file that says which keys go together, or auto to learn that from the values. May be repeated.
    aoa
        A file of AOA statements that say how the target's tensors become the golden's.
    aoa_reverse
        The AOA file maps the golden to the target: run it backwards.
    keys_only
        Check keys, shapes and dtypes, and read no values.
    """
    from tensordrift.pipeline.checkpoint import CheckpointRequest, check
    from tensordrift.reports.keys import print_keys
    from tensordrift.settings import with_flags

    shared = {"store": store, "config": with_flags(config, dask), "name": name, "labels": options.parse_labels(labels)}
    request = CheckpointRequest.checked(
        target, golden, mapping=mapping, aoa=aoa, aoa_reverse=aoa_reverse, keys_only=keys_only, **shared
    )
    with running("checkpoint", check, request, direct=direct) as summary:
        return present(summary, as_json, print_keys)
