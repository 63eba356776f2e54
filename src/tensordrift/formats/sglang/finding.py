"""Finding SGLang's dumps, in either layout."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.formats import folders
from tensordrift.formats.records import Dump, Part
from tensordrift.formats.sglang.dims import MOST_RANKS
from tensordrift.formats.sglang.dumper import read_files, read_lone
from tensordrift.formats.sglang.passes import read_pass
from tensordrift.formats.sglang.values import File, file_at, read_value
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

_FORMAT = "sglang"
_PASS = re.compile(r"(.*/TP[0-9]+_PP[0-9]+_Rank([0-9]{1,5})_pid[0-9]+)/Pass([0-9]{5,9})\.pt", re.DOTALL)
_MOST_OPENED = 2000  # in search of one that has dims


def find(path: str, _side: Side, _settings: Settings) -> Dump | None:
    if storage.is_file(path):
        if file := file_at(path):
            return Dump(path, _FORMAT, [Part(path, file.step, file.rank, partial(read_lone, file))], True, True)
        return _of_passes(path, [path])
    paths = [f"{folder.path}/{name}" for folder in folders.walk(path) for name in folder.files if name.endswith(".pt")]
    files = [file for each in paths if "/step=" in each and (file := file_at(each))]
    return _of_dumper(path, files) if files else _of_passes(path, paths)


def _of_dumper(path: str, files: Sequence[File]) -> Dump:
    if len(runs := sorted({file.run for file in files})) > 1:
        raise InputError(f"{path} holds more than one run: {runs[0]} and {runs[1]}. Give the folder of one.")
    places = defaultdict(list)
    for file in files:
        places[file.step, file.rank].append(file)
    ranks = {rank for _, rank in places}
    world, annotated = _survey(sorted(file for file in files if file.rank == min(ranks)))
    alone = world == 1 and ranks == {0}
    sharded, gaps = annotated and not alone, _gaps(files)
    parts = [
        Part(runs[0], step, None if alone else rank, partial(read_files, own, sharded, gaps.get((step, rank))))
        for (step, rank), own in sorted(places.items())
    ]
    missing = sorted(set(range(min(world, MOST_RANKS))) - ranks)
    return Dump(path, _FORMAT, parts, sharded=sharded, missing_ranks=missing)


def _gaps(files: Sequence[File]) -> dict[tuple[int, int], str]:
    """By step and rank. A rank counts its values from 1, and a save that fails leaves no file."""
    gaps: dict[tuple[int, int], str] = {}
    ordered = sorted(files, key=lambda file: (file.rank, file.order))
    for before, file in zip([None, *ordered], ordered, strict=False):
        step, order = (before.step, before.order) if before and before.rank == file.rank else (0, 0)
        if file.order > order + 1 and file.step <= step + bool(order):  # whole steps may have been left out
            gap = f"rank {file.rank}'s file with dump_index={order + 1} is missing"
            gaps[step, file.rank] = gaps[file.step, file.rank] = gap
    return gaps


def _survey(files: Sequence[File]) -> tuple[int, bool]:
    """How many ranks the run had; and if several, whether it says how its tensors are spread over them."""
    world = 1
    for file in files[:_MOST_OPENED]:
        meta = read_value(file).meta
        world = size if type(size := meta.get("world_size")) is int else world
        if "dims" in meta or size == 1:
            return world, "dims" in meta
    return world, False


def _of_passes(path: str, paths: Sequence[str]) -> Dump | None:
    passes = [found for each in paths if "/Pass" in each and (found := _PASS.fullmatch(each))]
    processes = folders.one_process_each(path, ((int(found[2]), found[1]) for found in passes))
    parts = [Part(found[0], int(found[3]), int(found[2]), partial(read_pass, found[0])) for found in passes]
    one_step = list(paths) == [path]
    return Dump(path, _FORMAT, parts, one_step, one_step or path in processes) if parts else None
