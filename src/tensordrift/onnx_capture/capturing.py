"""Running a model node by node, and writing each as an op of a capture, inside one op for the whole graph."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import NodeProto

from tensordrift.capturing.writer import Op, StepWriter, Stored
from tensordrift.errors import InputError
from tensordrift.onnx_capture.feeds import read_feeds
from tensordrift.onnx_capture.folding import Do
from tensordrift.onnx_capture.graph import Graph, subgraphs, taken
from tensordrift.onnx_capture.naming import ROOT, attributes_of, names_of, source_of, type_of
from tensordrift.onnx_capture.sessions import run_optimised
from tensordrift.onnx_capture.values import Values
from tensordrift.tensors.views import Array
from tensordrift.vocabulary import Phase, Role

_SLOTS = {Role.INPUT: "input", Role.PARAMETER: "parameters", Role.OUTPUT: "output"}
_OF_CODES = re.compile(r"\.Q[A-Z]|[Qq]uantize|Integer")
_FAR_OFF = 0.25  # a fused product that rounds its input gives up to 0.03


class Captured(NamedTuple):
    nodes: int
    optimised: dict[str, float]  # by output: the relative L2 distance of the optimised session's from the last node's
    notes: list[str]
    problems: list[str]


def capture_onnx(model: Path, inputs: Path, out: Path) -> Captured:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} exists, and is no empty folder. Delete it, or choose another.")
    onnxruntime.disable_telemetry_events()
    graph = Graph(model)
    feeds, notes = read_feeds(inputs, graph)
    with _writing(out) as writer:
        values = Values(graph, feeds, writer)
        ops = list(_nodes(graph, values))
        values.narrow_grids()
        if closed := [op["name"] for op in ops if op.get("hides")]:
            notes.append(f"only the inputs and outputs of nodes with subgraphs were recorded: {', '.join(closed[:3])}")
        if kinds := sorted({op["type"].rpartition(".")[2] for op in ops if _OF_CODES.search(op["type"])}):
            notes.append(
                f"the nodes {', '.join(kinds)} were recorded with their codes, which match no float model's values"
            )
        shipped, problems = _shipped(graph, feeds)
        root, distances, far_off = _root(graph, feeds, values, shipped)
        problems += far_off
        notes += _overflows(graph, feeds, shipped) if values.has_int8 and shipped else []
        environment = {"onnx": onnx.__version__, "onnxruntime": onnxruntime.__version__}
        manifest = {"world_size": 1, "environment": environment, "notes": notes, "problems": problems}
        writer.publish({**manifest, "ops": [*ops, root]})
    return Captured(len(ops), distances, notes, problems)


@contextmanager
def _writing(out: Path) -> Iterator[StepWriter]:
    """Yield a writer. If the model cannot be run to its end, the folder is left as empty as it was."""
    try:
        yield StepWriter(out, 0, 0)
    except FileExistsError:  # another process has claimed the folder
        raise
    except BaseException:
        shutil.rmtree(out / "step0", ignore_errors=True)
        raise


def _nodes(graph: Graph, values: Values) -> Iterator[Op]:
    names = iter(names_of([step.node for step in values.steps if step.do is Do.RECORD]))
    for step in values.steps:
        if step.do is Do.RECORD:
            op = _op(graph, step.node, next(names), values)
            op["attributes"] |= {"codes": values[step.codes].content.dtype.name} if step.codes else {}
            yield op
        else:
            (values.run if step.do is Do.RUN else values.declare)(step.node)
        values.release(step)


def _op(graph: Graph, node: NodeProto, name: str, values: Values) -> Op:
    tensors = []
    for at, value in enumerate(taken(node)):
        if value:
            tensors += _entries(
                name, Role.PARAMETER if value in values.constants else Role.INPUT, at, values.stored(value)
            )
    tensors.sort(key=lambda each: each["role"] != Role.INPUT)
    for at, value in enumerate(node.output):
        tensors += _entries(name, Role.OUTPUT, at, values.stored(value)) if value else []
    attributes = attributes_of(node) | {"opset": graph.opsets.get(node.domain.removeprefix("ai.onnx"))}
    op = {"name": name, "type": type_of(node), "phase": Phase.FORWARD, "parent": ROOT, "source": source_of(node, name)}
    return {**op, "attributes": attributes, "tensors": tensors} | ({"hides": True} if subgraphs(node) else {})


def _shipped(graph: Graph, feeds: Mapping[str, Array]) -> tuple[dict[str, Any], list[str]]:
    """Return the outputs of an optimised session; or none, and a problem."""
    try:
        return {name: each.content for name, each in zip(graph.outputs, run_optimised(graph, feeds), strict=True)}, []
    except Exception as error:  # ONNX Runtime's errors have no common class
        return {}, [f"ONNX Runtime runs each node, and fails on the whole model ({error})"]


def _root(
    graph: Graph, feeds: Mapping[str, Array], values: Values, shipped: Mapping[str, Any]
) -> tuple[Op, dict[str, float], list[str]]:
    """Return the op of the whole graph, whose outputs are the optimised session's, since those are what users ship."""
    plain = {name: values[name].content for name in graph.outputs}
    tensors = [entry for name in feeds for entry in _entries(ROOT, Role.INPUT, name, values.stored(name))]
    distances = {name: found for name in shipped if (found := _distance(shipped[name], plain[name])) is not None}
    problems = [
        f"the optimised session's {name} is {distance:.0%} off the last node's, so the nodes tell little of it"
        for name, distance in distances.items()
        if distance > _FAR_OFF and "float" in plain[name].dtype.name
    ]
    for name in plain:
        is_same = name not in shipped or distances.get(name) == 0
        tensors += _entries(ROOT, Role.OUTPUT, name, values.stored(name) if is_same else values.store(shipped[name]))
    return {"name": ROOT, "type": ROOT, "phase": Phase.FORWARD, "tensors": tensors}, distances, problems


def _overflows(graph: Graph, feeds: Mapping[str, Array], shipped: Mapping[str, Any]) -> list[str]:
    """Return a note if ONNX Runtime's quick int8 products give other results than its exact ones."""
    with suppress(Exception):  # the note is only a help
        exact = zip(graph.outputs, run_optimised(graph, feeds, is_exact=True), strict=True)
        if distance := max(_distance(shipped[name], each.content) or 0 for name, each in exact):
            return [
                f"ONNX Runtime's int8 products overflow on this CPU, which moves the results by {distance:.2g}. "
                "Quantise with reduce_range, or to uint8 weights"
            ]
    return []


def _entries(op: str, role: Role, key: int | str, stored: Mapping[str, Stored]) -> list[Stored]:
    return [{"name": f"{op}.{_SLOTS[role]}.{key}{end}", "role": role, **fields} for end, fields in stored.items()]


@np.errstate(all="ignore")
def _distance(ours: Any, theirs: Any) -> float | None:
    """Return the relative L2 distance of two arrays of numbers."""
    if not isinstance(ours, np.ndarray) or ours.dtype.kind in "OSUc":
        return None
    if ours.shape != theirs.shape:
        return np.inf
    ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    difference = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, ours - theirs)
    return float(np.linalg.norm(difference) / np.linalg.norm(theirs[np.isfinite(theirs)])) if difference.any() else 0.0
