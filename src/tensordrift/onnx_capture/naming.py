"""Names, types and attributes of nodes, as a capture records them."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from onnx import AttributeProto, NodeProto, helper

ROOT = "Graph"
_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.STRING, AttributeProto.INTS, AttributeProto.FLOATS)
_LONGEST = 256  # items of an attribute: a tree ensemble keeps its whole model in them
_COUNTER = re.compile(r"(node_.*|n\d+|[A-Za-z]+_\d+|)")
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n *(.*)')


def names_of(nodes: Sequence[NodeProto]) -> list[str]:
    """Return a name of its own for each node, which is the same in every layer but for the layer's number."""
    counts, names = Counter([ROOT]), [""] * len(nodes)
    # Like nodes of one scope are numbered as their counters are, since a quantiser lists them in another order.
    for at in sorted(range(len(nodes)), key=lambda at: _counted(nodes[at].name)):
        stem = name = _name(nodes[at])
        while counts[name]:
            name = f"{stem}_{counts[stem]}"
            counts[stem] += bool(counts[name])
        counts[name] += 1
        names[at] = name
    return names


def _counted(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem.rstrip("_"), int(name[len(stem) :] or 0)


def _name(node: NodeProto) -> str:
    """Return the node's name; but its scope for a mere counter, and its first output's name for none."""
    if _COUNTER.fullmatch(node.name) and (scope := _scope(node)) is not None:
        return f"{scope}/{node.op_type}"
    return str(node.name or next(filter(None, node.output), node.op_type))


def _metadata(node: NodeProto, key: str) -> str:
    return next((each.value for each in node.metadata_props if each.key == f"pkg.torch.onnx.{key}"), "")


def _scope(node: NodeProto) -> str | None:
    """Return the path of the module that the node came from, as PyTorch's older exporter writes it: /h.0/attn."""
    with suppress(ValueError, TypeError):
        *modules, _ = json.loads(_metadata(node, "name_scopes").replace("'", '"'))
        path = modules[-1] if modules else ""
        return re.sub(r"\.(?!\d+(\.|$))", "/", f".{path}") if path else ""
    return None


def source_of(node: NodeProto, name: str) -> str | None:
    """Return the line of code that the exporter recorded, and the node's own name if it goes by another."""
    line = "{}:{}: {}".format(*frames[-1]) if (frames := _FRAME.findall(_metadata(node, "stack_trace"))) else ""
    own = f"the node {node.name}" if node.name and node.name != name else ""
    return ", in ".join(filter(None, (line, own))) or None


def type_of(node: NodeProto) -> str:
    """Return Onnx.MatMul for an op of the standard, and com.microsoft.Attention for one of another domain."""
    return f"{'Onnx' if node.domain in ('', 'ai.onnx') else node.domain}.{node.op_type}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    found = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.type in _PLAIN}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in found.items()
        if not isinstance(value, list | bytes) or len(value) <= _LONGEST
    }
