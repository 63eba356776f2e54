"""Watch the gradients that enter and leave one module call, without adding a node to the autograd graph.

Aliasing a module's inputs, as `register_full_backward_hook` does, forbids in-place ops and regroups the sums of
gradients, which changes their last bits. So we find the nodes that the call made and that feed one of its inputs, and
add up what they send there. That is the call's own share, even if a residual connection uses the same tensor.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from .naming import Leaves
from .snapshots import put
from .writer import StepWriter, Stored

Edge = tuple[Node, int]  # where a tensor's gradient goes: a node, and which of its slots
Uses = dict[Edge, list[tuple[Node, int]]]
Select = Callable[[torch.Tensor], torch.Tensor]


def backward_pass() -> int | None:
    """The number of the backward pass that this thread is running, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


@dataclass(frozen=True)
class _Input:
    tensor: torch.Tensor
    version: int
    edge: Edge
    base_edge: Edge | None  # an in-place op on a view sends its gradient to the view's base


@dataclass(frozen=True)
class _PassThrough:
    """A hook on a tensor that a call returned as it came, as Identity does."""

    edge: Edge
    first_node: int
    handle: RemovableHandle


class CallStart:
    """The place of a call's inputs in the graph, noted before an in-place op can move it."""

    def __init__(self, inputs: Leaves, enclosing: CallStart | None) -> None:
        self.enclosing = enclosing
        self.passed_through: list[_PassThrough] = []  # by this call, or by one inside it
        self.first_node: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined, unused-ignore]
        self.inputs = {
            path: _Input(tensor, tensor._version, _edge(tensor), _base_edge(tensor))
            for path, tensor in _differentiable(inputs).items()
        }


class GradientWatch:
    """Stores the gradients of one call, from the first backward pass that reaches it.

    Its hooks live on graph nodes, so it keeps no node and no activation: the graph is freed as usual.
    """

    def __init__(self, start: CallStart, outputs: Leaves, writer: StepWriter, on_reached: Callable[[], None]) -> None:
        self._writer, self._on_reached = writer, on_reached
        self._pass: int | None = None
        self._sums: dict[str, torch.Tensor] = {}
        self._awaited: Counter[str] = Counter()
        self.handles: list[RemovableHandle] = []

        tensors = _differentiable(outputs)
        edges = {path: _edge(tensor) for path, tensor in tensors.items()}
        uses = _uses(edges.values(), start.first_node)
        self.arriving: dict[str, Stored] = {path: {} for path in tensors}
        self.produced: dict[str, Stored] = {path: {} for path in start.inputs}
        for path, tensor in tensors.items():
            self._watch_output(path, tensor, uses, list(edges.values()), start)
        for path, source in start.inputs.items():
            if source.edge not in edges.values():
                self._watch_input(path, source, uses)
        _unhook_shared(start, uses)

    def settle(self) -> None:
        """Store the shares still open: some node that might have added to them was not on the way to the loss."""
        while self._sums:
            path, total = self._sums.popitem()
            self.produced[path] = put(self._writer, total)

    def _watch_output(self, path: str, tensor: torch.Tensor, uses: Uses, outputs: list[Edge], start: CallStart) -> None:
        edge, base_edge = _edge(tensor), _base_edge(tensor)
        passed_through = [name for name, source in start.inputs.items() if source.edge == edge]
        select: Select = _whole
        # A later in-place op takes a view's node out of the graph, hooks and all. Where the view merely reshapes a
        # result of this call, as in Linear, that result has the same gradient and stays in the graph.
        if base_edge and (base := tensor._base) is not None and base.numel() == tensor.numel():
            own = _made_since(base_edge[0], start.first_node)
            if own and len(uses.get(base_edge, ())) == 1 and base_edge not in outputs:
                tensor, select = base, _window(tensor, base)
        hook = partial(self._arrive, path, passed_through, select)
        self.handles.append(tensor.register_hook(hook))  # type: ignore[no-untyped-call, unused-ignore]
        if passed_through:
            start.passed_through.append(_PassThrough(edge, start.first_node, self.handles[-1]))

    def _watch_input(self, path: str, source: _Input, uses: Uses) -> None:
        routes: list[tuple[Edge, Select]] = [(source.edge, _whole)]
        if source.base_edge and source.tensor._base is not None and source.tensor._version != source.version:
            routes.append((source.base_edge, _window(source.tensor, source.tensor._base)))
        for edge, select in routes:
            for node, slot in uses.get(edge, ()):
                self._awaited[path] += 1
                self.handles.append(node.register_hook(partial(self._contribute, path, slot, select)))

    def _in_first_pass(self) -> bool:
        if self._pass is None:
            self._pass = backward_pass()
            self._on_reached()
        return self._pass == backward_pass()

    def _arrive(self, path: str, passed_through: list[str], select: Select, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self._in_first_pass():
            self.arriving[path] = put(self._writer, select(gradient.detach()))
            self.produced.update(dict.fromkeys(passed_through, self.arriving[path]))

    def _contribute(
        self, path: str, slot: int, select: Select, sent: tuple[torch.Tensor | None, ...], _: object
    ) -> None:
        if not self._in_first_pass():
            return
        if (gradient := sent[slot]) is not None:
            share = select(gradient.detach())
            self._sums[path] = self._sums[path] + share if path in self._sums else share.clone()
        self._awaited[path] -= 1
        if not self._awaited[path] and path in self._sums:
            self.produced[path] = put(self._writer, self._sums.pop(path))


def _unhook_shared(start: CallStart, uses: Uses) -> None:
    """Record no gradient for a passed-through tensor that earlier code used too, as beside an identity shortcut.

    Its gradient includes that code's share, so a fault there would show here, before its own place in backward order.
    """
    for each in start.passed_through:
        if not all(_made_since(node, each.first_node) for node, _ in uses.get(each.edge, ())):
            each.handle.remove()
        elif start.enclosing is not None:
            start.enclosing.passed_through.append(each)


def _differentiable(leaves: Leaves) -> dict[str, torch.Tensor]:
    return {path: leaf for path, leaf in leaves.items() if isinstance(leaf, torch.Tensor) and _in_graph(leaf)}


def _in_graph(tensor: torch.Tensor) -> bool:
    # A view taken under no_grad claims to require a gradient, yet has no place in the graph.
    detached_view = tensor.grad_fn is None and tensor._base is not None and tensor._base.requires_grad
    return tensor.requires_grad and not detached_view


def _edge(tensor: torch.Tensor) -> Edge:
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch.enable_grad():  # type: ignore[no-untyped-call, unused-ignore]
        view: Any = tensor.view_as(tensor)  # as get_gradient_edge does, from torch 2.2 on
    return view.grad_fn.next_functions[0][0], 0


def _base_edge(tensor: torch.Tensor) -> Edge | None:
    base = tensor._base
    return _edge(base) if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype else None


def _made_since(node: Node, first_node: int) -> bool:
    return bool(node._sequence_nr() >= first_node)  # type: ignore[attr-defined, unused-ignore]


def _uses(outputs: Iterable[Edge], first_node: int) -> Uses:
    """For each edge, the nodes of this call that send a gradient along it, and from which slot."""
    uses: Uses = defaultdict(list)
    waiting = [node for node, _ in outputs]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node in seen or not _made_since(node, first_node):
            continue
        seen.add(node)
        for slot, (following, index) in enumerate(node.next_functions):
            if following is not None:
                uses[following, index].append((node, slot))
                waiting.append(following)
    return uses


def _whole(gradient: torch.Tensor) -> torch.Tensor:
    return gradient


def _window(view: torch.Tensor, base: torch.Tensor) -> Select:
    """A function that cuts the view's part out of a gradient of its base."""
    base_shape, base_strides = base.shape, base.stride()
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def select(gradient: torch.Tensor) -> torch.Tensor:
        laid_out = gradient.new_empty_strided(base_shape, base_strides).copy_(gradient)
        return laid_out.as_strided(shape, strides, offset)

    return select
