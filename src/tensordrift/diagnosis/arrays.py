"""Whole-array steps that NumPy lacks. An index of -1 means that there is no such item."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Flags = NDArray[np.bool_]
Numbers = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]


def narrow(errors: Numbers) -> Numbers:
    """Return the errors as float32, which is enough for relative ones and halves the memory of a large run."""
    return errors.astype(np.float32, copy=False)


def constant(value: float, length: int) -> Numbers:
    """Return a read-only array of one value, which takes no memory."""
    return np.broadcast_to(np.float32(value), length)


def looked_up(values: NDArray[Any], where: Indices, absent: int = False) -> NDArray[Any]:
    """Return `values[where]`, with `absent` for an index of -1."""
    return np.append(values, values.dtype.type(absent))[where]


def gathered(values: Numbers, owners: Indices) -> Numbers:
    """Return, for each item, the largest value among the items that it owns; 0 if it owns none."""
    largest = np.zeros(len(values) + 1, values.dtype)
    np.maximum.at(largest, owners, values)  # those with no owner fall into the spare item
    return largest[:-1]


def changes(*keys: NDArray[Any]) -> Flags:
    """Return where each run of equal keys begins."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def turns(keys: NDArray[Any]) -> Indices:
    """Return, for each item, how many before it have the same key."""
    order, found = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found


def medians(values: Numbers, groups: Indices, chosen: Flags) -> Numbers:
    """Return, for each group, the upper median of its chosen values; 0 if it has none."""
    found = np.zeros(groups.max() + 1)
    values, groups = values[chosen], groups[chosen]
    ends = np.cumsum(np.bincount(groups, minlength=len(found)))
    for group, members in enumerate(np.split(values[np.argsort(groups, kind="stable")], ends[:-1])):
        if len(members):
            middle = len(members) // 2
            found[group] = np.partition(members, middle)[middle]
    return found


def fingerprints(marks: Iterable[ArrayLike]) -> NDArray[np.int64]:
    """Return, for each item, a hash of its integer marks."""
    key = np.zeros(1, np.uint64)
    for mark in marks:
        key = key + np.asarray(mark).astype(np.int64).view(np.uint64)
        for _ in range(2):
            key ^= key >> np.uint64(32)
            key *= np.uint64(0x9E3779B97F4A7C15)
        key ^= key >> np.uint64(32)
    return key.view(np.int64)
