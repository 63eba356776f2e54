"""The grids that a run's weights lie on, and the layers that add the most error."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.reports.console import counted

COLUMNS = ("op", "grid", "grid_declared", "sqnr_db")  # of `tensors`
_GRIDS, _LAYERS = 4, 3  # that are named


def grids(tensors: pa.Table) -> list[tuple[str, str]]:
    """Return the facts of a summary; none if nothing is quantised."""
    rows = tensors.select(["name", *COLUMNS]).filter(pc.is_valid(tensors["sqnr_db"])).sort_by("sqnr_db").to_pylist()
    weights, layers = ([row for row in rows if bool(row["grid"]) == is_weight] for is_weight in (True, False))
    if not rows:
        return []
    kinds = Counter(f"{row['grid']} ({'declared' if row['grid_declared'] else 'recognised'})" for row in weights)
    words = [f"{counted(count, 'weight')} {kind}" for kind, count in kinds.most_common(_GRIDS)]
    words += [f"{len(kinds) - _GRIDS} more in the column grid"] * (len(kinds) > _GRIDS)
    ranked = [f"{row['sqnr_db']:.1f} dB {row['op' if layers else 'name']}" for row in (layers or weights)[:_LAYERS]]
    return [("Quantised", "; ".join(words) or "activations only"), ("Lowest SQNR", "; ".join(ranked))]
