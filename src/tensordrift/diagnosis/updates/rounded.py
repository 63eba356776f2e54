"""Weights that one side did not move, where 16 bits would have rounded the other side's step away."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift.diagnosis.arrays import Flags
from tensordrift.diagnosis.measures.working_precision import NARROW, fits
from tensordrift.diagnosis.table import Table
from tensordrift.metrics.updates import GOLDEN_STILL, MOVED, NEVER_MOVED, ROUNDED_AWAY, TARGET_STILL
from tensordrift.pairing.weights import weight_of
from tensordrift.vocabulary import Role

_STILL = NEVER_MOVED, MOVED, TARGET_STILL, GOLDEN_STILL, ROUNDED_AWAY


def settled(tensors: pa.Table) -> pa.Table:
    """Return the table, where such an update is wholly wrong if that side's other weights show that it has 32 bits.

    A weight's own values cannot tell: ones fit any dtype, and so does what was loaded from a 16-bit checkpoint.
    """
    table, is_wrong = Table(tensors), np.zeros(len(tensors), bool)
    for side, kind in ("target", TARGET_STILL), ("golden", GOLDEN_STILL):
        if (is_still := table.among("update_kind", kind)).any() and _is_wide(table, side):
            is_wrong |= is_still
    if not is_wrong.any():
        return tensors
    errors = pc.if_else(is_wrong, 1.0, tensors["update_err"])
    return tensors.set_column(tensors.schema.get_field_index("update_err"), "update_err", errors)


def notes(rows: Table, is_measured: Flags) -> list[str]:
    """Return a note on the weights that may be missing from an optimizer that was not recorded."""
    is_unseen = rows.among("update_kind", TARGET_STILL, ROUNDED_AWAY) & (rows["update_err"] == 0)
    moved, still = (
        {weight_of(name) for name in rows.words("name", is_measured & chosen)} for chosen in (~is_unseen, is_unseen)
    )
    if not (names := sorted(still - moved)) or (is_measured & ~rows.has("update_from")).any():
        return []
    return [
        f"{len(names):,} of the target's weights never moved, such as {names[0]}, but their precision would round the "
        "golden's steps away. To check that they are trained, give capture the optimizer."
    ]


def _is_wide(table: Table, side: str) -> bool:
    """Return whether most of the side's weights need over 16 bits: of those that moved, or of all if none did."""
    varies = table[f"{side}_min"] < table[f"{side}_max"]
    chosen = varies & table.has("update_err") & ~table.among("update_kind", *_STILL)
    if not chosen.any():
        chosen = varies & table.among("role", Role.PARAMETER)
    is_narrow = np.any([fits(table, side, dtype, chosen) for dtype in NARROW], 0)
    return bool(2 * np.count_nonzero(is_narrow) < np.count_nonzero(chosen))
