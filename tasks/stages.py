"""The tasks that take the place of the library's functions in `pipeline.sequences`."""

from prefect.runtime import flow_run

from tensordrift.pipeline.sequences import Stages
from tensordrift.tasks import checkpoint, convert
from tensordrift.tasks.discover import discover
from tensordrift.tasks.judge import judge
from tensordrift.tasks.measure import convert_and_compare
from tensordrift.tasks.merge import merge_ranks
from tensordrift.tasks.pair import pair
from tensordrift.tasks.policy import retried
from tensordrift.tasks.progress import progress
from tensordrift.tasks.publish import publish
from tensordrift.tasks.rules import parse_rules
from tensordrift.tasks.split import split

TASKS = Stages(
    flow_run_id=flow_run.get_id,
    progress=progress,
    discover=retried(discover),
    parse_rules=retried(parse_rules),
    pair=retried(pair),
    split=split,
    measure=retried(convert_and_compare),
    merge=merge_ranks,
    judge=judge,
    publish=publish,
    discover_checkpoints=retried(checkpoint.discover),
    judge_keys=checkpoint.judge,
    discover_sources=retried(convert.discover),
    plan_conversion=retried(convert.plan),
    convert=retried(convert.convert),
    write_manifest=convert.write_manifest,
)
