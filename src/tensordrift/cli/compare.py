"""`tensordrift compare` and `tensordrift demo`."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tensordrift.cli import options
from tensordrift.cli.exits import Exit
from tensordrift.cli.presenting import present
from tensordrift.cli.running import running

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
    steps: options.Steps = None,
    ranks: options.Ranks = None,
    mapping: list[str] | None = None,
    noise_run: Path | None = None,
    shards: str | None = None,
    fusion_rules: Path | None = None,
    quant_rules: Path | None = None,
    unfused_rules: Path | None = None,
    ops: Annotated[list[str] | None, Parameter(name="--op", consume_multiple=1)] = None,
    pairs_only: bool = False,
    recompute: Annotated[bool | None, Parameter(negative="--no-recompute")] = None,
    kl: bool = False,
    plugins: options.Plugins = None,
    save_converted: Path | None = None,
    config: options.Config = None,
    name: options.Name = None,
    labels: options.Labels = None,
    store: options.Store = None,
    direct: options.Direct = False,
    dask: options.Dask = None,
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
        A YAML file that says which names go together: ours, or one of msprobe's. Or auto, to pair
        by values. May be repeated.
    noise_run
        A dump of the golden's code in the target's precision, which measures the noise.
    shards
        Join the ranks' shards into whole tensors: a YAML file of placements, auto to infer them, or megatron.
    fusion_rules
        The JSON of a compiled Ascend model, or a folder of them for a tree of models.
    quant_rules
        The JSON that maps a quantised model's ops to the unquantised golden's.
    unfused_rules
        The JSON of the model compiled without fusion, whose dump is the golden.
    ops
        Only these ops of an Ascend graph: names, patterns, ids, or FIRST:LAST:STEP.
    pairs_only
        Pair the tensors, and read no values.
    recompute
        Compute each op again from its own inputs, to find the error that it adds. On, unless the settings say not.
    kl
        Measure msaccucmp's KL divergence too, in a second pass. It is of each tensor scaled to [0, 1], so doubled
        logits give 0. The KL of the softmax of logits is always measured: see the view `tokens`.
    plugins
        A script to run: a metric, alg_<Name>.py, or a layout, convert_<FROM>_to_<TO>.py. May be repeated.
    save_converted
        Also write both sides' tensors into this folder, as `convert` does.
    """
    from tensordrift.pipeline.request import Request
    from tensordrift.settings import with_flags

    request = Request.of(
        target,
        golden,
        steps=steps,
        ranks=ranks,
        mapping=mapping,
        noise_run=noise_run,
        shards=shards,
        fusion_rules=fusion_rules,
        quant_rules=quant_rules,
        unfused_rules=unfused_rules,
        ops=ops,
        pairs_only=pairs_only,
        kl=kl,
        plugins=plugins,
        save_converted=save_converted,
        config=with_flags(config, dask, recompute),
        name=name,
        labels=options.parse_labels(labels),
        store=store,
    )
    with comparison(request, direct) as summary:
        return present(summary, as_json)


def demo(*, store: options.Store = None, direct: options.Direct = False, as_json: options.Json = False) -> Exit:
    """Compare a small sample that has a fault. Exits 0 once the fault is shown."""
    from tensordrift import sample
    from tensordrift.pipeline.request import Request

    folder = Path(sample.__file__).resolve().parent
    print(_DEMO, file=sys.stderr)
    with comparison(Request.of(folder / "target", folder / "golden", store=store, name="demo"), direct) as summary:
        present(summary, as_json)
    fault = summary.first_fault
    return Exit.PASS if fault and (fault.rank, fault.op) == sample.PLANTED_FAULT else Exit.BUG


def comparison(request: "Request", direct: bool) -> AbstractContextManager["Summary"]:
    return running("compare", _directly, request, direct=direct)


def _directly(request: "Request") -> "Summary":
    from tensordrift.pipeline import compare as pipeline  # a flow's server starts first, and loads while we import

    return pipeline.compare(request)
