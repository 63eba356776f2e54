"""The allowances: healthy causes of an error that the checks alone would call a fault.

To add one, write a function that returns `Allowed`, and list it at the end of its file and in docs/diagnosis.md.
"""

from tensordrift.diagnosis.allowances import (
    distributions,
    near_ties,
    ops,
    quantised,
    quantisers,
    small,
    updates,
    values,
    weights,
)

# In this order: the ops and weights need the scales of the small tensors, and near ties the error upstream.
ALLOWANCES = (
    *small.ALLOWANCES,
    *values.ALLOWANCES,
    *distributions.ALLOWANCES,
    *quantised.ALLOWANCES,
    *quantisers.ALLOWANCES,
    *ops.ALLOWANCES,
    *weights.ALLOWANCES,
    *updates.ALLOWANCES,
    *near_ties.ALLOWANCES,
)
