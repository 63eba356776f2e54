"""Reading the JSON that `atc --mode=1` writes of a compiled model, or AMCT of a quantised one."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensordrift.errors import InputError
from tensordrift.files import read_json
from tensordrift.formats.ascend.names import whole_op
from tensordrift.pairing.fusion.graph import Edge, Graph, Node, Output, grouped
from tensordrift.pairing.fusion.quantisation import with_pairs
from tensordrift.tensors.views import is_shape

_ORIGINALS = "_datadump_original_op_names"
_EDGE = re.compile(r"(.+):(-?[0-9]{1,9})", re.DOTALL)  # a name may hold colons itself
_WORDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


def read_rules(path: str) -> Graph:
    document = read_json(path)
    graphs = document.get("graph") if isinstance(document, dict) else None
    if not isinstance(graphs, list) or not all(isinstance(graph, dict) for graph in graphs):
        raise InputError(f'{path}: not a rule file: it has no list named "graph". Write one with atc --mode=1.')
    nodes: dict[str, Node] = {}
    place = {}
    for number, graph in enumerate(graphs):
        ops = graph.get("op", [])
        if not isinstance(ops, list):
            raise InputError(f'{path}: graph {number}: "op" must be a list. Write the file again with atc --mode=1.')
        for position, op in enumerate(ops):
            try:
                node = _node(op)
            except ValueError as error:
                name = repr(op["name"]) if isinstance(op, dict) and isinstance(op.get("name"), str) else position
                raise _malformed(path, name, error) from error
            if nodes.setdefault(node.name, node) is node:
                place[node.name] = number, node.id
    if not nodes:
        raise InputError(f"{path}: the rule file lists no ops. Write it again with atc --mode=1.")
    names = [name for holder in (document, *graphs) if isinstance(name := holder.get("name"), str)]
    graph = Graph(path, names, sorted(grouped(list(nodes.values())), key=lambda node: place[node.name]))
    for node in graph.nodes:
        try:
            for edge in (*node.inputs, Edge(node.name, 0)):
                graph.source(edge)
        except ValueError as error:
            raise _malformed(path, repr(node.name), error) from error
    return with_pairs(graph.with_nodes(_with_origins(node, graph) for node in graph.nodes))


def _malformed(path: str, op: object, error: ValueError) -> InputError:
    return InputError(f"{path}: op {op}: {error}. Correct it, or write the file again with atc --mode=1.")


def _node(op: Any) -> Node:
    _checked(op, dict, "it")
    name, kind = (_checked(op.get(key), str, f'"{key}"') for key in ("name", "type"))
    attributes = _attributes(op, '"attr"')
    listed = _value(attributes, _ORIGINALS, "s", str, many=True)
    originals = (whole_op(name),) if listed is None else tuple(filter(None, listed))
    return Node(
        name=whole_op(name),
        type=kind,
        id=_checked(_or(op.get("id"), 0), int, '"id"'),
        inputs=tuple(filter(None, map(_edge, _checked(_or(op.get("input"), []), list, '"input"')))),
        outputs=tuple(map(_output, _checked(_or(op.get("output_desc"), []), list, '"output_desc"'))),
        originals=originals,
        fused=listed is not None and bool(originals),
        multiop=bool(_value(attributes, "_datadump_is_multiop", "b", bool)),
        l1=_value(attributes, "_L1_fusion_sub_graph_no", "s", str) or "",
        no_task=bool(_value(attributes, "_no_task", "b", bool)),
    )


def _edge(text: Any) -> Edge | None:
    """None for an optional input that is absent, and for a control edge."""
    if not _checked(text, str, 'each item of "input"'):
        return None
    if not (found := _EDGE.fullmatch(text)):
        raise ValueError(f'"input" has {text!r:.80}, which is not of the form producer:index')
    return Edge(whole_op(found[1]), int(found[2])) if int(found[2]) >= 0 else None


def _output(descriptor: Any) -> Output:
    attributes = _attributes(_checked(descriptor, dict, 'each item of "output_desc"'), '"attr" of "output_desc"')
    origin, layout, fallback = (
        _value(attributes, key, "s", str)
        for key in ("_datadump_origin_name", "_datadump_origin_format", "origin_format")
    )
    shape = _value(attributes, "origin_shape", "i", int, many=True)
    return Output(
        origin or "",
        _value(attributes, "_datadump_origin_output_index", "i", int),
        layout or fallback,
        tuple(shape) if shape and is_shape(shape) else None,  # a dynamic one has -1 in it
        _checked(_or(descriptor.get("dtype"), ""), str, '"dtype"'),
    )


def _with_origins(node: Node, graph: Graph) -> Node:
    """An op that stands for just one original needs no origins written out."""
    alone = len(graph.groups[node.group]) == 1 and not node.l1
    if len(node.originals) != 1 or (node.fused and not alone):
        return node
    outputs = (replace(output, origin=output.origin or node.originals[0]) for output in node.outputs or [Output()])
    return replace(node, outputs=tuple(outputs))


def _attributes(holder: Mapping[str, Any], what: str) -> dict[str, Any]:
    found = {}
    for entry in _checked(_or(holder.get("attr"), []), list, what):
        key = _checked(_checked(entry, dict, f"each item of {what}").get("key"), str, f'"key" in {what}')
        found[key] = entry.get("value")
    return found


def _value(attributes: Mapping[str, Any], key: str, tag: str, kind: type, many: bool = False) -> Any:
    """None if the attribute is absent."""
    if key not in attributes:
        return None
    what, value = f'the attribute "{key}"', _or(attributes[key], {})
    if many and _checked(value, dict, what):
        value = _checked(value.get("list"), dict, f'"list" of {what}')
        value = {name: items for name, items in value.items() if name != "val_type"}
    if not _checked(value, dict, what):
        return [] if many else None
    if not many:
        return _checked(value.get(tag), kind, f'"{tag}" of {what}')
    return [
        _checked(item, kind, f"each item of {what}") for item in _checked(value.get(tag), list, f'"{tag}" of {what}')
    ]


def _checked(value: Any, kind: type, what: str) -> Any:
    if kind is int and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,18}", value):
        return int(value)  # as protobuf's own JSON writes 64-bit numbers
    if type(value) is not kind or (isinstance(value, int) and abs(value) >= 1 << 63):
        raise ValueError(f"{what} must be {_WORDS[kind]}, but is {'missing' if value is None else repr(value):.60}")
    return value


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
