"""The allowance for activations that an op has rounded to codes."""

import numpy as np

from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance
from tensordrift.ops.onnx import QUANTISER


def quantised_activation(run: Facts, tolerance: Tolerance) -> Allowed:
    """Return the error that a quantiser was measured to add. One with no partner hands that error on."""
    rows = run.rows
    where = rows.among("formula", QUANTISER)
    added, is_paired = rows["local_rel_l2"][where], rows.compared[where]
    shown = np.maximum(tolerance.error, run.errors.of_ordinary_tokens() * tolerance.share)[where]
    return Allowed(where, explains=added * is_paired, hands_on=np.where(is_paired, shown, added))


ALLOWANCES = (quantised_activation,)
