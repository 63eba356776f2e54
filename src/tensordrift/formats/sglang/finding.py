"""Finding SGLang's dumps, in either layout."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from tensordrift.errors import InputError
from tensordrift.formats import folders
from tensordrift.formats.records import Dump, Part
from tensordrift.formats.sglang.dumper import read_files, read_lone
from tensordrift.formats.sglang.passes import read_pass
from tensordrift.formats.sglang.values import File, file_at, read_value
from tensordrift.settings import Settings
from tensordrift.vocabulary import Side

_FORMAT = "sglang"
_PASS = re.compile(r"(.*/TP[0-9]+_PP[0-9]+_Rank([0-9]{1,5})_pid[0-9]+)/Pass([0-9]{5,9})\.pt", re.DOTALL)
_MOST_OPENED = 2000  # in search of one that has dims


def find(path: str, _side: Side, _settings: Settings) -> Dump | None:
    if os.path.isfile(path):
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
    ranks, notes = {rank for _, rank in places}, []
    world, annotated = _survey(sorted(file for file in files if file.rank == min(ranks)))
    if world > len(ranks):
        notes.append(f"{path} holds the files of {len(ranks)} of its run's {world} ranks.")
    [((rank, order), count)] = Counter((file.rank, file.order) for file in files).most_common(1)
    if count > 1:
        notes.append(f"{path} may mix two runs: rank {rank} has {count} files with dump_index={order}.")
    alone = world == 1 and ranks == {0}
    sharded = annotated and not alone
    parts = [
        Part(runs[0], step, None if alone else rank, partial(read_files, own, sharded))
        for (step, rank), own in sorted(places.items())
    ]
    return Dump(path, _FORMAT, parts, notes=notes, sharded=sharded)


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
    processes: dict[int, str] = {}
    for found in passes:
        if (other := processes.setdefault(int(found[2]), found[1])) != found[1]:
            raise InputError(
                f"{path} holds more than one run: {other} and {found[1]} are the same rank. "
                "Give the folder of one, or remove the older."
            )
    parts = [Part(found[0], int(found[3]), int(found[2]), partial(read_pass, found[0])) for found in passes]
    one_step = list(paths) == [path]
    return Dump(path, _FORMAT, parts, one_step, one_step or path in processes.values()) if parts else None
