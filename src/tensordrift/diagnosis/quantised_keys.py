"""Judging a key that is quantised. `tensors.grid_ratio` says how well its grid explains each of its elements."""

from typing import NamedTuple

from tensordrift.formats.gguf import IMATRIX

GRID, SEARCHED = "grid", "searched_scales"  # in `tensors.allowance`
WHOLE = 1.25  # times the error that the grid is expected to give. With an importance matrix, llama.cpp reached 1.17
UNRELATED = 1  # an error that zeros would have too


class OnGrid(NamedTuple):
    """The columns of `tensors` that have these names."""

    dtype: str
    rel_l2: float
    grid: str
    grid_declared: bool
    grid_rel_l2: float
    grid_ratio: float
    grid_cause: str | None


class Held(NamedTuple):
    is_sound: bool
    words: str
    allowance: str | None = None


def held_to_grid(key: OnGrid, believed: tuple[str, ...]) -> Held:
    """Return what a differing key's grid says of it. `believed` is `rules.grids`."""
    error = f"rel_l2 is {key.rel_l2:.3g}, and {key.grid} explains {key.grid_rel_l2:.3g}"
    if not key.grid_declared and key.grid.split()[0] not in believed:
        return Held(False, f"it lies on a grid of {key.grid}, which rules.grids does not list")
    if key.grid_ratio <= 1:
        return Held(True, f"quantised: {error}", GRID)
    if _is_searched(key.dtype) and key.rel_l2 <= WHOLE * key.grid_rel_l2:
        return Held(True, f"quantised, and judged only as a whole: {error}", SEARCHED)
    cause = f"; {key.grid_cause}" if key.grid_cause and key.rel_l2 < UNRELATED else ""
    return Held(False, f"{error}; the worst error is {key.grid_ratio:.3g} times its limit{cause}")


def _is_searched(dtype: str) -> bool:
    """Return whether the quantiser may give up some elements for others: by a code book, or an importance matrix."""
    return dtype.startswith("iq") or dtype.endswith(IMATRIX)
