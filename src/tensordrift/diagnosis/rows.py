"""What each row of the `tensors` table is, and what evidence it rests on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tensordrift import columns
from tensordrift.diagnosis import result_names
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.table import Table
from tensordrift.ops import lookup
from tensordrift.ops.spec import Trait
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import JUDGED, Evidence, Phase, Role, Status

Row = Mapping[str, Any]  # of `tensors`, by column

_MASK_DOMINATES = 10  # a mask lies this many times further from zero than any score


class Rows(Table):
    """Arrays with an item a row."""

    def __init__(self, table: pa.Table) -> None:
        super().__init__(_without_formula_evidence(table))
        open_to_judging = ~self.has("status") | self.among("status", *JUDGED)
        self.compared = open_to_judging & self.has("evidence")
        # An earlier judgement may have excused a shape; the row then has a status, and no evidence.
        self.misshapen = self.among("status", Status.SHAPE_MISMATCH) | (open_to_judging & ~self.compared)
        self.is_alone = self.among("status", Status.ONLY_TARGET, Status.ONLY_GOLDEN)
        self.is_cross_check = self.has("check_kind")  # of the target against itself, as between replicas
        self.is_input = self.among("role", Role.INPUT)
        self.is_parameter = self.among("role", Role.PARAMETER)
        self.is_gradient = self.among("role", Role.GRADIENT)
        self.is_output = ~(self.is_input | self.is_parameter)
        self.is_backward = self.among("phase", Phase.BACKWARD) | self.is_gradient
        self.is_api = self.mapped("op_type", lookup.is_api, bool)
        self.is_product = self.is_a("product", "convolution")
        # An API's backward record is of its last autograd node, which another kernel need not share.
        self.unrelated = self.misshapen & self.is_api & self.is_backward & self.is_output
        self.misshapen &= ~self.unrelated
        self.is_loose = ~self.has("op_type")  # a tensor by itself, of no known op
        self.is_ordered = columns.flags(table["ordered"])
        self.is_trained = self["step"] > 0
        self.is_scalar = self.compared & self.among("evidence", Evidence.SCALAR)
        self.is_finding: Flags = self.is_scalar & self.is_cross_check  # of pairing by samples
        self.by_checksum = self.compared & self.among("evidence", Evidence.CHECKSUM)
        self.by_values = self.compared & self.has("rel_l2")
        self.by_statistics = self.compared & ~(self.by_values | self.by_checksum | self.is_scalar)
        self.is_discrete = self._are_whole_numbers() & ~self.is_scalar & ~self.has("round_off")
        self.is_exact: Flags = self.is_discrete | self.by_checksum
        self.is_real: Flags = (self.by_values | self.by_statistics) & ~self.is_discrete & ~self.is_cross_check
        # The kernel leaves masks out. But a dump's statistics hold them, and there they swamp the rest.
        self.holds_mask: Flags = self["golden_min"] < np.minimum(
            dtypes.MASK, -_MASK_DOMINATES * np.abs(self["golden_max"])
        )
        self.axes = np.empty(len(self), np.uint8)
        self.last_axis, self.size = np.empty((2, len(self)), np.float32)
        for where, block in self.blocks():
            self.axes[where], self.last_axis[where], self.size[where] = _shapes(block)
        # Dumps of APIs know no parameters: they are among the inputs, and their gradients among the outputs.
        may_be_weight = self.is_trained & self.is_api & self.is_input & ~self.is_backward & (self.axes > 0)
        may_be_weight &= ~self.has("producers")  # a capture's functions do know them
        self.is_weight: Flags = (self.is_parameter | may_be_weight) & self.is_real
        self.is_summed: Flags = self.is_gradient | (self.is_backward & self.is_output & (self.axes == 1))  # over tokens

    def is_a(self, *kinds: str | Trait) -> Flags:
        """Return the rows whose op is of any of these families, or has any of these traits."""
        return self.mapped("op_type", lambda op_type: lookup.is_a(op_type, *kinds), bool)

    def is_listed(self, trait: Trait, listed: tuple[str, ...]) -> Flags:
        """Return the rows whose op has the trait, by a list of `rules.ops`."""
        return self.mapped("op_type", lambda op_type: lookup.is_listed(op_type, trait, listed), bool)

    def round_off(self) -> Numbers:
        """Return the round-off of the coarser of each row's two dtypes; 0 for integers."""
        ours, theirs = (self.mapped(name, dtypes.round_off, np.float32) for name in ("dtype", "golden_dtype"))
        coarser: Numbers = np.maximum(ours, theirs)
        return coarser

    def golden_max_abs(self) -> Numbers:
        """Return the golden's largest absolute value."""
        return np.maximum(np.abs(self["golden_min"]), np.abs(self["golden_max"]))

    def _are_whole_numbers(self) -> Flags:
        """Return the rows of integers or booleans, which one side may hold as floats."""
        ours, theirs = (self.mapped(name, dtypes.is_discrete, bool) for name in ("dtype", "golden_dtype"))
        if (mixed := ours != theirs).any():
            # A float that is too narrow for the golden's integers has lost them. Its statistics show no more than that.
            fits = self.golden_max_abs() * self.round_off() <= 1
            mixed &= np.where(self.by_values, fits | theirs, self.by_statistics & theirs & ~fits)
        # Both sides may have saved their ids as floats.
        low, high = self["golden_min"], self["golden_max"]
        may_be_ids = self.by_values & ~ours & ~theirs & (high > 1) & (high == np.floor(high)) & (low == np.floor(low))
        whole: Flags = (ours & theirs) | mixed | self.named(may_be_ids, result_names.INDICES)
        return whole


def _without_formula_evidence(table: pa.Table) -> pa.Table:
    """Return the table, in which a row that was only recomputed is uncompared again, whatever it was judged to be."""
    if table["local_rel_l2"].null_count == len(table):
        return table
    by_formula = columns.among(table["evidence"], Evidence.FORMULA)
    was_judged = pc.and_(by_formula, columns.among(table["status"], *JUDGED))
    before = pc.if_else(table["golden_name"].is_valid(), columns.text(Status.SKIPPED), columns.text(Status.ONLY_TARGET))
    for name, chosen, word in ("evidence", by_formula, columns.text(None)), ("status", was_judged, before):
        table = table.set_column(table.schema.get_field_index(name), name, pc.if_else(chosen, word, table[name]))
    return table


def _shapes(rows: Table) -> tuple[Indices, Numbers, Numbers]:
    """Return each row's number of axes, the length of its last axis, and the number of elements compared."""
    axes, items = rows.flattened("shape")
    sizes, ends = np.append(np.maximum(columns.numbers(items), 1), 1), np.cumsum(axes)
    elements = np.where(axes > 0, np.multiply.reduceat(sizes, ends - axes), 1)
    compared = rows["n"]
    return axes, np.where(axes > 0, sizes[ends - 1], 1), np.maximum(np.where(np.isnan(compared), elements, compared), 1)
