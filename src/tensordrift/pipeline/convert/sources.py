"""The parts of a dump or a checkpoint that a conversion reads."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tensordrift.errors import InputError
from tensordrift.formats import discovery
from tensordrift.formats.ascend.converters import with_scripts
from tensordrift.formats.checkpoints import finding as checkpoints
from tensordrift.formats.records import Part
from tensordrift.pairing.parts import RankStep
from tensordrift.pipeline.convert.items import Item, folder_for, items_of
from tensordrift.pipeline.convert.request import ConvertRequest
from tensordrift.pipeline.run import Run
from tensordrift.vocabulary import Side


class Source(NamedTuple):
    path: str
    items: Callable[[], list[Item]]  # runs in a worker, so it must pickle


def discover(run: Run) -> list[Source]:
    """Return the steps and ranks of the dump, or the checkpoint."""
    request = run.request
    assert isinstance(request, ConvertRequest)
    try:
        dump = discovery.discover(request.target, Side.TARGET, run.settings, "source")
        parts = list(dump.parts)
        run.notes += dump.notes
    except InputError as error:
        try:
            parts = [checkpoints.find(request.target, Side.TARGET)]
        except InputError:
            raise error from None
    return _sources(run, parts, "", request.layout, request.to)


def sources_of(run: Run, rank_steps: Sequence[RankStep]) -> list[Source]:
    """Return the steps and ranks that a comparison reads, each side in a folder of its own."""
    sources = []
    for side, path in ((Side.TARGET, run.request.target), (Side.GOLDEN, run.request.golden)):
        compared = [getattr(each, side) for each in rank_steps if not each.is_noise]
        places = {(part.step, part.rank) for part in compared if part}  # no rank, where shards are joined
        parts = discovery.discover(path, side, run.settings).parts
        chosen = [part for part in parts if not places.isdisjoint([(part.step, part.rank), (part.step, None)])]
        sources += _sources(run, chosen, f"{side}/", None, "npy")
    return sources


def _sources(run: Run, parts: Sequence[Part], prefix: str, layout: str | None, form: str) -> list[Source]:
    def items(part: Part) -> Callable[[], list[Item]]:
        return partial(items_of, part, prefix + (folder_for(part) if len(parts) > 1 else ""), layout, form)

    return [Source(part.path, items(part)) for part in with_scripts(parts, run.request.plugins, layout)]
