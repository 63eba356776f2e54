"""The rows that were recomputed, and a rounding of operands that most of their products share."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.ops import lookup
from tensordrift.recomputing.precision import INT8_BY_TENSOR, TFLOAT32, TRUNCATED, WITHIN_INT8, Precision
from tensordrift.recomputing.tally import PLAIN
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Kind

_TF32 = Precision.of(TFLOAT32).round_off
_TRUNCATION = 1.44  # round-offs: the share by which truncating both factors shrinks a product
_LEAST_TF32 = 0.25  # of its rounding: products that are closer than this have some other error
_MANY = 0.25  # of the products: if so many need truncation, or one scale for a whole tensor, all have that
_REMEDY = "so that was taken for their working precision. Set rules.precision to float32 to hold the run to its dtypes."


class Shared(NamedTuple):
    """A rounding of their operands that most products, or most convolutions, have in common."""

    precision: str
    truncates: bool
    of_convolutions: bool  # alone, as is PyTorch's default for TF32

    @property
    def note(self) -> str:
        whom, how = "convolutions" if self.of_convolutions else "products", "truncate" if self.truncates else "round"
        return f"Most {whom} are as far off as if they {how} their operands to {self.precision}, {_REMEDY}"


class Recomputed(Table):
    """Arrays with an item for each recomputed row. `where` has their places among all rows."""

    def __init__(self, rows: Rows, rules: Rules) -> None:
        chosen = rows.has("local_rel_l2")
        # Joined samples were recomputed with the first rank's weights, which holds only while the copies are equal.
        if (copies := rows.has("by_samples") & rows.is_cross_check & rows.is_parameter).any():
            chosen = chosen & ~np.isin(rows["step"], rows["step"][copies & (rows["rel_l2"] > 0)])
        self.where: Indices = np.flatnonzero(chosen)
        super().__init__(rows.arrow.filter(chosen) if len(self.where) else rows.arrow[:0])
        self.error = self["local_rel_l2"]
        self.is_convolution = self._is_a("convolution")
        self.is_product = self.is_convolution | self._is_a("product")
        # A coarser rounding looks localised too, where most of a result is zeros.
        self._is_vague = ~self.has("local_kind") | self.among("local_kind", Kind.LOCALISED)
        self.may_be_coarser = self._is_vague | self.among("local_kind", Kind.PRECISION)
        self.shared = None if rules.precision else self._shared(~rows.is_backward[self.where])

    def rounding_in(self, round_off: Numbers | float, truncates: bool = False) -> Numbers:
        """Return the rounding of each op if all its operands and steps had this round-off; 0 where it is not known."""
        return np.nan_to_num(round_off * np.hypot(self["local_gain"], _TRUNCATION * truncates))

    def rounding_under(self, shared: Shared) -> Numbers:
        """Return the rounding that a shared one gives each op; 0 for those that it does not cover."""
        covered = self.is_convolution if shared.of_convolutions else self.is_product | self._is_a("attention")
        if round_off := _TF32 if shared.precision == TFLOAT32 else dtypes.round_off(shared.precision):
            return np.where(covered, self.rounding_in(round_off, shared.truncates), 0)
        # Integers have no round-off, so they explain only the error that they were found to give.
        fits = self._rounds_to(shared.precision) | self.among("local_precision", WITHIN_INT8)
        return np.where(covered & fits, self.error, 0)

    def _rounds_to(self, precision: str) -> Flags:
        # A tensor with no outliers looks as if each token had a scale of its own.
        return self.among("local_precision", precision, *["int8"] * (precision == INT8_BY_TENSOR))

    def _is_a(self, family: str) -> Flags:
        return self.mapped("formula", lambda name: lookup.family_of(name) == family, bool)

    def _shared(self, is_forward: Flags) -> Shared | None:
        # A device's TF32 cannot be carried out to the bit, so it is also known by its size. The others must be proved.
        by_size = self._is_vague & (self.error > PLAIN * self["local_rounding"])
        by_size &= self.error > _LEAST_TF32 * self.rounding_in(_TF32)
        rounds, truncates = (by_size & (self.error <= PLAIN * self.rounding_in(_TF32, cuts)) for cuts in (False, True))
        rounds |= self.among("local_precision", TFLOAT32, "float16")
        truncates = (truncates | self.among("local_precision", TRUNCATED)) & ~rounds
        others = self.words("local_precision", self.has("local_precision")) - {TFLOAT32, "float16", TRUNCATED}
        others -= {WITHIN_INT8}
        if np.count_nonzero(self.among("local_precision", INT8_BY_TENSOR)) > _MANY * self.is_product[is_forward].sum():
            others -= {"int8"}
        ways = {name: self._rounds_to(name) for name in sorted(others, reverse=True)} | {TFLOAT32: rounds | truncates}

        found, formulas = None, self.codes("formula")[0]
        for of_convolutions in True, False:
            voters = self.is_product & is_forward & (self.is_convolution == of_convolutions)
            for way, fits in ways.items():
                counts, votes = (np.bincount(formulas, each) for each in (voters, voters & fits))
                # One op is no majority. But TF32 is the default for convolutions, and a lone product may follow them.
                may_be_alone = way == TFLOAT32 and counts.sum() == 1 and (of_convolutions or found is not None)
                if (2 * votes > counts).any() and (votes.sum() > 1 or may_be_alone):
                    cuts = np.count_nonzero(voters & fits & truncates) > _MANY * votes.sum()
                    found = Shared(way, bool(cuts), of_convolutions)
        return found
