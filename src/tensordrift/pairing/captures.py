"""Pairing captures that were made in different ways: compiled, sharded, with a loss scale, or of fewer modules."""

from collections.abc import Callable
from dataclasses import replace

from tensordrift.formats.records import Op, Tensor, Trace
from tensordrift.ops.lookup import is_a
from tensordrift.ops.onnx import QUANTISER
from tensordrift.pairing.shards.gathering import Ranks
from tensordrift.pairing.traces import OpPair, Paired, TensorPair
from tensordrift.pairing.weights import part_of, weight_of
from tensordrift.tensors.placements import Partial, Shard
from tensordrift.tensors.transforms import crop, scale
from tensordrift.tensors.unsharding import held
from tensordrift.vocabulary import Phase, Side

_OWN, _REDUCED = ".parameters_grad", ".reduced_grad"
_OPERAND = "an operand of the optimizer: its update is judged"


def made_alike(target: Trace, golden: Trace) -> tuple[Trace, Trace]:
    """Return the traces with the same loss scale, and with reduced gradients on both sides if that can be."""
    if (factor := target.loss_scale / golden.loss_scale) != 1:
        golden = _with_ops(golden, lambda ops: [_scaled(op, factor) for op in ops])
    if target.is_one_process != golden.is_one_process:
        target, golden = _with_reduced(target, golden), _with_reduced(golden, target)
    return target, golden


def settled(paired: Paired, target: Trace, golden: Trace) -> Paired:
    """Return the pairs, less what one side says that it did not record. A shard is set against its part of a whole."""
    ops = paired.ops
    if target.left_out or golden.left_out:
        ops = [_less_left_out(pair, target, golden) for pair in ops]
    if any(is_a(kind, QUANTISER) for kind in {op.type for op in target.ops}):
        ops = list(map(_less_lone_quantiser, ops))
    if any(op.phase is Phase.UPDATE for trace in (target, golden) for op in trace.ops):
        recorded = {side: {_word(op) for op in trace.ops} for side, trace in zip(Side, (target, golden), strict=True)}
        ops = [_less_one_sided(pair, recorded) for pair in ops]
    if not paired.dumped and any(
        tensor.cuts for trace in (target, golden) for op in trace.ops for tensor in op.tensors
    ):
        ops = [pair._replace(tensors=list(map(_windowed, pair.tensors))) for pair in ops]
    return replace(paired, ops=ops, problems=[*paired.problems, *target.problems, *golden.problems])


def without_operands(paired: Paired) -> Paired:
    """Return the pairs, with an optimizer's state and its copy of the old weight skipped."""

    def skipped(pair: OpPair) -> OpPair:
        is_update = (op := pair.target or pair.golden) and op.phase is Phase.UPDATE
        return _skipped(pair, _OPERAND, _is_operand) if is_update else pair

    return replace(paired, ops=list(map(skipped, paired.ops)))


def _is_operand(pair: TensorPair) -> bool:
    tensor = pair[0] or pair[1]
    return bool(tensor and not tensor.check and (part_of(tensor.name) or "").startswith(("before", "state.")))


def _with_ops(trace: Trace, change: Callable[[list[Op]], list[Op]]) -> Trace:
    if isinstance(trace, Ranks):
        trace = replace(trace, traces={rank: _with_ops(own, change) for rank, own in trace.traces.items()})
    return replace(trace, ops=change(list(trace.ops)))


def _scaled(op: Op, factor: float) -> Op:
    if op.phase is not Phase.BACKWARD and not op.signature.endswith(_REDUCED):
        return op
    return op._replace(tensors=[each._replace(view=each.view and scale(each.view, factor)) for each in op.tensors])


def _with_reduced(trace: Trace, other: Trace) -> Trace:
    """Return a single process's trace, whose own gradients also stand for the other side's reduced ones."""
    if not (trace.is_one_process and (wanted := [op for op in other.ops if op.signature.endswith(_REDUCED)])):
        return trace
    if any(op.signature.endswith(_REDUCED) for op in trace.ops):
        return trace
    counters = {op.name.rpartition(".")[2] for op in wanted}
    own = [op for op in trace.ops if op.signature.endswith(_OWN)]
    latest = {op.signature: op for op in own}
    added = []
    for op in latest.values() if len(counters) == 1 else (op for op in own if op.name.rpartition(".")[2] in counters):
        name = _REDUCED.join(op.name.rsplit(_OWN, 1))
        tensors = [tensor._replace(name=f"{name}.{tensor.slot}") for tensor in op.tensors]
        added.append(Op(name, op.signature.removesuffix(_OWN) + _REDUCED, tensors, op.type, Phase.UPDATE))
    return replace(trace, ops=[*trace.ops, *added])


def _less_left_out(pair: OpPair, target: Trace, golden: Trace) -> OpPair:
    hides = any(op and op.hides for op in (pair.target, pair.golden))
    for at, side, other in (0, Side.GOLDEN, golden), (1, Side.TARGET, target):
        if (op := (pair.target, pair.golden)[at]) and other.left_out:
            module, _, word = op.signature.rpartition(".")
            is_unseen = word in ("forward", "backward") and module in other.left_out
            hides |= is_unseen

            def is_left_out(tensors: TensorPair, at: int = at, whole: bool = is_unseen, other: Trace = other) -> bool:
                own = tensors[at]
                return bool(own and not tensors[1 - at] and (whole or weight_of(own.name) in other.left_out))

            pair = _skipped(pair, f"the {side} did not record it", is_left_out)
    if not hides:
        return pair
    return pair._replace(**{"target" if pair.target else "golden": (pair.target or pair.golden)._replace(hides=True)})  # type: ignore[union-attr, arg-type]


def _less_lone_quantiser(pair: OpPair) -> OpPair:
    is_quantiser = pair.target and is_a(pair.target.type, QUANTISER)
    return _skipped(pair, "a quantiser is held to its scale", lambda both: not both[1]) if is_quantiser else pair


def _word(op: Op) -> str:
    return op.signature.rpartition(".")[2]


def _less_one_sided(pair: OpPair, recorded: dict[Side, set[str]]) -> OpPair:
    side, op = (Side.GOLDEN, pair.target) if pair.target else (Side.TARGET, pair.golden)
    if not op or op.phase is not Phase.UPDATE or _word(op) in recorded[side]:
        return pair
    what = "optimizer" if _word(op) == "update" else "reduced gradients"
    return _skipped(pair, f"the {side} recorded no {what}", lambda tensors: not (tensors[0] and tensors[0].check))


def _skipped(pair: OpPair, reason: str, is_chosen: Callable[[TensorPair], bool]) -> OpPair:
    def skipped(tensor: Tensor | None) -> Tensor | None:
        return tensor and tensor._replace(skip=tensor.skip or reason)

    return pair._replace(tensors=[(skipped(t), skipped(g)) if is_chosen((t, g)) else (t, g) for t, g in pair.tensors])


def _windowed(pair: TensorPair) -> TensorPair:
    ours, theirs = pair
    if not (ours and theirs) or ours.shape == theirs.shape:
        return pair
    return _part(ours, theirs) or ours, _part(theirs, ours) or theirs


def _part(whole: Tensor, shard: Tensor) -> Tensor | None:
    """Return the part of a whole tensor that lies where a shard does."""
    if whole.cuts or not (shard.cuts and whole.view) or any(isinstance(cut.placement, Partial) for cut in shard.cuts):
        return None
    cuts = [(cut.placement, cut.size, cut.coordinate) for cut in shard.cuts if isinstance(cut.placement, Shard)]
    try:
        runs = held(whole.view.shape, cuts)
    except ValueError:
        return None
    view = crop(whole.view, tuple(slice(each[0].start, each[-1].stop) if each else slice(0, 0) for each in runs))
    return (
        whole._replace(view=view, shape=view.shape, statistics=None, checksum=None)
        if view.shape == shard.shape
        else None
    )
