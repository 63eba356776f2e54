"""Finding the result files of `msprobe compare` in a folder: one a rank, or its parts."""

import os
import re
from collections import defaultdict

from tensordrift import storage
from tensordrift.errors import InputError
from tensordrift.formats import folders, sheets

_RESULT = re.compile(r"(?!~\$).*compare_result", re.IGNORECASE)
_RANK = re.compile(r"rank_?(\d{1,9})(?!\d)", re.IGNORECASE)
_PART = re.compile(r"_part_?\d+$")
_NOT_INPUT = ("~$", "multi_ranks_compare_merge")  # Excel's lock files, and what merging wrote


def find_results(path: str) -> tuple[dict[tuple[int, int], list[str]], list[str]]:
    """The files by step and rank, and notes on those left out. Folders named `step<N>` give the steps."""
    if storage.is_file(path):
        return {(0, _rank(os.path.basename(path), None)): [path]}, []
    results: dict[tuple[int, int], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    others = []
    for folder in (folder for folder in folders.walk(path) if not folder.prefix):
        for name in sorted(folder.files, key=folders.natural):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() not in sheets.SUFFIXES or name.startswith(_NOT_INPUT):
                continue
            if _RESULT.match(name):
                place = folder.step or 0, _rank(name, folder.rank)
                results[place][f"{folder.path}/{_PART.sub('', stem)}"].append(f"{folder.path}/{name}")
            else:
                others.append(name)
    if not results:
        raise InputError(f"{path} holds no results of msprobe. Their names are like compare_result_rank0_<time>.xlsx.")
    notes = [f"Left out, as not named compare_result_*: {', '.join(others[:5])}"] if others else []
    return {place: _one_result(place[1], results[place], notes) for place in sorted(results)}, notes


def _rank(name: str, of_folder: int | None) -> int:
    return int(found[1]) if (found := _RANK.search(name)) else of_folder or 0


def _one_result(rank: int, rivals: dict[str, list[str]], notes: list[str]) -> list[str]:
    """Of one result that was saved in several formats, one is read."""
    files, *others = rivals.values()
    if others:
        raise InputError(
            f"{files[0]} and {others[0][0]} are both results of rank {rank}. "
            "Keep one; or, if they are of different steps, put each step's in a folder step<N>."
        )
    suffix = next(suffix for suffix in sheets.SUFFIXES if any(file.lower().endswith(suffix) for file in files))
    notes += [f"{file} was left out for its copy in {suffix}." for file in files if not file.lower().endswith(suffix)]
    return [file for file in files if file.lower().endswith(suffix)]
