"""The cause that the batching suggests for a fault: what sets the tokens that are off apart from the others."""

import re

import numpy as np

from tensordrift.pairing.samples.findings import shifted
from tensordrift.pairing.samples.tokens import Places, Tokens
from tensordrift.tensors.views import Array

_ATTENTION = re.compile(r"(?i)attn|attention")
_MOST = 0.8  # of the sequences that a cause would touch


def cause_of(tokens: Tokens, rows: Array, off: Array, first: int, name: str) -> str | None:
    """Return the cause in words. `rows` are the tokens of the tensor `name`, `off` some of those, and `first` one."""
    if len(wrong := np.intersect1d(shifted(tokens), off)):
        at = wrong[tokens.position[wrong].argmin()]
        given = tokens.target.positions[at], tokens.golden.positions[at]
        return f"the target gave {tokens.words(at)} the position {given[0]}, and the golden {given[1]}"
    attends = bool(_ATTENTION.search(name))
    for side, places in ("target", tokens.target), ("golden", tokens.golden):
        starts = rows[tokens.position[rows] == 0]
        is_off = np.isin(tokens.sequence[starts], tokens.sequence[off])
        for is_packed, where, touched in _neighbours(places, starts) if tokens.position[first] == 0 else ():
            # With no sequence that stands alone, any fault would look the same.
            if not touched.all() and not (is_off & ~touched).any() and is_off.sum() > _MOST * touched.sum():
                seen = "packed texts see each other" if is_packed else "attention sees the pads"
                counted = f"positions count the {'earlier texts' if is_packed else 'pads'}"
                is_moved = (tokens.target.positions[starts] != tokens.golden.positions[starts])[touched].all()
                which = f"only those that lie {where} {'another' if is_packed else 'pads'} in the {side}'s rows"
                return which + (f": {seen}" if attends else f": {counted}" if is_moved else "")
        own = tokens.sequence == tokens.sequence[first]
        if attends and places.passes[first] > places.passes[own].min():
            return (
                f"the {side} decoded it from a cache, and the tokens before it are right: look at what the cache holds"
            )
    return None


def _neighbours(places: Places, starts: Array) -> list[tuple[bool, str, Array]]:
    """Return, for the sequences that begin at these tokens, which lie after or beside other texts, or pads."""
    column = places.slots % places.columns
    _, row, filled = np.unique([places.passes, places.slots - column], axis=1, return_inverse=True, return_counts=True)
    row = row.ravel()[starts]
    shares, is_late = np.bincount(row)[row] > 1, column[starts] > 0
    return [
        (True, "after", shares & is_late),
        (True, "beside", shares),
        (False, "after", ~shares & is_late),
        (False, "beside", filled[row] < places.columns[starts]),
    ]
