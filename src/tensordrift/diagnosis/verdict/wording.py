"""A fault's kind, as far as the stored measurements tell it, and its evidence in a sentence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.verdict import kinds
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Check, Evidence, Kind, Phase, Role

_MOST_NAMES = 4
_MOST_FUSED = 12
_UNLISTED = "its scales may be too large. If such codes are meant, add them to rules.grids"

Described = tuple[Kind, str, str | None]


class Context(NamedTuple):
    """What is known of a faulty row beyond its own columns."""

    error: float
    upstream: float
    limit: float
    by_gap: bool  # whether upstream of it are the tensors around it, and not its op's own inputs
    arguments: Sequence[Row]  # its op's plain arguments that differ
    ranks: int
    maker: str  # of an input, or of an output that unpaired functions made, in a few words


def describe(row: Row, context: Context) -> Described:
    """Return a fault's kind, its evidence, and a few words on its kind if the measurements name one."""
    if row["evidence"] is None:
        return Kind.SHAPE, f"{_slot(row)} has {_shapes(row)}{_fused(row)}", None
    if math.isinf(context.error) and row["evidence"] != Evidence.SCALAR:
        return Kind.NONFINITE, _nonfinite(row) + _fused(row), None
    if context.arguments and (row["role"] == Role.OUTPUT or row["evidence"] == Evidence.SCALAR):
        listed = "; ".join(_value(each) for each in context.arguments[:_MOST_NAMES])
        return Kind.ARGUMENT, listed if row["role"] == Role.INPUT else f"{listed}: {_evidence(row, context)}", None
    if row["grid"] and (row["grid_cause"] or context.error > context.limit):
        return Kind.PARAMETER, _off_grid(row), row["grid_cause"] or _UNLISTED
    evidence = _evidence(row, context) + _underflow(row) + _fused(row)
    if named := kinds.from_metrics(row, context.limit, context.ranks):
        return named[0], evidence, named[1]
    if row["max_abs_err"] and context.error <= context.limit:  # so it is a part of the tensor that stands out
        evidence += f", and one element by {row['max_abs_err']:.3g} among values up to {_max_abs(row):.3g}"
    return Kind.PARAMETER if row["role"] == Role.PARAMETER else Kind.UNEXPLAINED, evidence, None


def failed_check(name: str, pattern: tuple[float, float] | None, allowance: str | None) -> str:
    """Return the check in a few words. One of pattern has a value and a limit of its own, which no column holds."""
    shown = "{:.2g} nats".format if name == Check.DISTRIBUTION else percent
    numbers = f", {shown(pattern[0])} against a limit of {shown(pattern[1])}" if pattern else ""
    return f"check: {name}{numbers}" + (f", with the wider limit for {allowance!r}" if allowance else "")


def first_nonfinite(row: Row) -> str:
    """Return the evidence of the first NaN or Inf of a dump that has no golden."""
    origin = {Role.INPUT: "it comes from code that was not dumped", Role.PARAMETER: "it was so before its op ran"}
    cause = origin.get(row["role"], "no tensor before it does, on any rank")
    return f"{_slot(row)} {_held(row, 'target')}" + (f", and {cause}" if row["ordered"] else "")


def different_inputs(row: Row) -> str:
    how = "differs" if row["rel_l2"] is None else _how_far(row, counted=dtypes.is_discrete(row["dtype"]))
    return f"the runs were fed different inputs: {row['name']} {how}"


def percent(share: float) -> str:
    if share and not 1e-4 <= share < 100:
        return f"{share:.1e}"
    return f"{share * 100:.2g}%" if share < 0.995 else f"{share:.0%}"


def _evidence(row: Row, context: Context) -> str:
    if row["evidence"] == Evidence.SCALAR:
        return _value(row)
    if row["evidence"] == Evidence.CHECKSUM:
        return f"the checksum of {_slot(row)} differs" + (", and none before it does" if row["ordered"] else "")
    if row["rel_l2"] is None:
        return f"the statistics of {_slot(row)} differ: {_changes(row)}"
    if row["logprob_gap"] is not None and row["softmax_kl"] is None:
        gaps = f"{row['logprob_gap']:.2g} nats off on average, and {row['logprob_worst']:.2g} at most"
        return f"{_slot(row)} {gaps}" + ", in some sequences or positions all one way" * bool(row["logprob_drift"])
    off = _how_far(row, counted=dtypes.is_discrete(row["dtype"]) and not context.limit)
    if row["noise_rel_l2"] is not None:
        off += f" (the noise run is {percent(row['noise_rel_l2'])} off)"
    if row["role"] == Role.PARAMETER or not row["ordered"] or row["check_kind"]:
        exceeds = context.error > context.limit > 0 and row["golden_norm"]
        return f"{_slot(row)} {off}" + (f", where {percent(context.limit)} is allowed" if exceeds else "")
    before = f"{'tensors before it' if context.by_gap else 'inputs'} {percent(context.upstream)} off"
    if row["role"] == Role.INPUT:
        return f"{before}, {_slot(row)} {off}, and {context.maker}"
    maker = context.maker or ("not all inside it was recorded" if row["hides"] else "")
    return f"{before}, {'gradient' if row['phase'] == Phase.BACKWARD else 'output'} {off}" + f", and {maker}" * bool(
        maker
    )


def _off_grid(row: Row) -> str:
    off = f"{_slot(row)} {percent(row['rel_l2'])} off"
    return f"{off}, where {row['grid']} gives about {percent(row['grid_rel_l2'])}"


def _how_far(row: Row, *, counted: bool) -> str:
    if counted and row["n"]:
        return f"differs in {row['n_diff']:,} of {row['n']:,} elements"
    return f"{percent(row['rel_l2'])} off" if math.isfinite(row["rel_l2"]) else "is not zero, as the golden is"


def _shapes(row: Row) -> str:
    ours, theirs = row["shape"], row["golden_shape"]
    if ours is None or theirs is None:
        return "a tensor on one side, and a plain value on the other"
    return f"shape {ours} against {theirs}" + (": its transpose would fit" if ours[::-1] == theirs else "")


def _fused(row: Row) -> str:
    names = row["originals"] or []
    more = f" and {len(names) - _MOST_FUSED} more" if len(names) > _MOST_FUSED else ""
    return f" (fused from {', '.join(names[:_MOST_FUSED])}{more})" if names and names != [row["op"]] else ""


def _max_abs(row: Row) -> float:
    return float(max(abs(row["golden_min"] or 0), abs(row["golden_max"] or 0)))


def _underflow(row: Row) -> str:
    too_small = row["dtype"] == "float16" and 0 < _max_abs(row) < dtypes.limits("float16")["tiny"]
    return " (all its values lie below the normal range of float16)" if too_small else ""


def _held(row: Row, side: str) -> str:
    if row[f"{side}_nan"] is None:
        return f"runs from {row[f'{side}_min'] or 0:.4g} to {row[f'{side}_max'] or 0:.4g}"
    counts = {"NaN": row[f"{side}_nan"], "Inf": row[f"{side}_inf"]}
    return "has " + (" and ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none")


def _nonfinite(row: Row) -> str:
    origin = ", from finite inputs" if row["ordered"] and row["role"] == Role.OUTPUT else ""
    return f"{_slot(row)} {_held(row, 'target')}{origin}; the golden {_held(row, 'golden')}"


def _changes(row: Row) -> str:
    pairs = ((name, row[f"target_{name}"], row[f"golden_{name}"]) for name in ("norm", "max", "min", "mean"))
    return ", ".join([f"{name} {t:.4g} against {g:.4g}" for name, t, g in pairs if None not in (t, g) and t != g][:3])


def _value(row: Row) -> str:
    return f"{_slot(row)} is {row['target_value']:.60} against {row['golden_value']:.60}"


def _slot(row: Row) -> str:
    name: str = row["name"]
    return name.removeprefix(f"{row['op']}.").removeprefix(f"{row['op']}:")
