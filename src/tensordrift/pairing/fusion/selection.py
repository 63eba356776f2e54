"""Choosing some of a graph's ops: by id, by a range of ids, or by a pattern of names."""

import re
from collections.abc import Sequence

from tensordrift import patterns
from tensordrift.errors import InputError
from tensordrift.pairing.fusion.graph import Graph, Node

_RANGE = re.compile(r"([0-9]{1,18})(?::([0-9]{0,18})(?::([1-9][0-9]{0,17}))?)?")


def chosen_groups(graph: Graph, choices: Sequence[str]) -> frozenset[int]:
    """An op brings its whole group along. With no choices, every group."""
    groups: set[int] = set()
    for choice in choices:
        if not (found := {node.group for node in graph.nodes if _chooses(choice, node)}):
            last = max(node.id for node in graph.nodes)
            raise InputError(
                f"--op {choice!r} chooses no op of {graph.path}. Give a name, a pattern, an id up to {last}, "
                "or FIRST:LAST:STEP."
            )
        groups |= found
    return frozenset(groups or graph.groups)


def _chooses(choice: str, node: Node) -> bool:
    if not (found := _RANGE.fullmatch(choice)):
        return any(patterns.matches(choice, name) for name in (node.name, *node.originals))
    first, last, step = found.groups()
    return node.id in range(int(first), int(first if last is None else last or node.id) + 1, int(step or 1))
