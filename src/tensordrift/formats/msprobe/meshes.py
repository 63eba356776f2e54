"""The placements that msprobe records for a distributed tensor."""

from typing import Any

import numpy as np

from tensordrift.tensors.placements import Cut, Partial, Placement, Replicate, Shard

_REDUCTIONS = {"sum": "sum", "avg": "mean", "max": "max", "min": "min"}


def recorded_cuts(leaf: dict[str, Any], rank: int | None) -> tuple[Cut, ...] | None:
    """None where the leaf has none, or none that can be understood: the placement is then found as for any tensor."""
    try:
        mesh = np.array(leaf["device_mesh"], np.int64)
        [coordinates] = np.argwhere(mesh == rank).tolist()
        axes = zip(map(_placement, leaf["placements"]), mesh.shape, coordinates, strict=True)
        return tuple(Cut(f"mesh{number}", *axis) for number, axis in enumerate(axes))
    except (KeyError, TypeError, ValueError, OverflowError):
        return None


def _placement(entry: Any) -> Placement:
    match entry:
        case {"Shard": {"dim": int(dim)}}:
            return Shard(dim)
        case {"Partial": {"reduce_op": str(reduction)}}:
            return Partial(_REDUCTIONS[reduction])
        case {"Replicate": _}:
            return Replicate()
    raise ValueError(entry)
