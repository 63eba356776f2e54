"""How far off each row is, as numbers that mean the same whatever the evidence."""

import math

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Numbers, constant, narrow
from tensordrift.diagnosis.measures import arguments, statistics
from tensordrift.diagnosis.rows import Rows

_MOST = 1e6  # a relative error against a golden of zeros; only NaN and Inf count as infinite
_SPARSE = 0.2  # the share of the elements that carry the error, at most; noise spreads over 0.64
_SMALL_TOKEN = 0.1  # of a typical token's size: the gradient of a smaller one is measured against this
_UNRELATED = 0.5  # the error of a token that is all rounding, or all wrong


class Errors:
    """Arrays with an item a row. All but `rmse` and `golden_rms` are relative to the golden's size."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        same_checksum = rows.by_checksum & rows.equal("target_checksum", "golden_checksum")
        same_scalar = rows.is_scalar & rows.equal("target_value", "golden_value")
        self.identical: Flags = (rows.by_values & (rows["n_diff"] == 0)) | same_checksum | same_scalar
        self.is_sparse: Flags = (rows["mean_abs_err"] / rows["rmse"]) ** 2 < _SPARSE  # few elements carry the error

        # The relative L2 error, or the best stand-in for it.
        self.total: Numbers = arguments.errors(rows, rows.is_scalar & ~same_scalar)
        self.total[rows.by_checksum & ~same_checksum] = 1
        self.total[rows.by_values] = _capped(rows["rel_l2"], rows["n_nonfinite_diff"] > 0)[rows.by_values]
        if rows.by_statistics.any():
            self.total[rows.by_statistics] = _capped(*statistics.moved(rows))[rows.by_statistics]

        # The golden's root mean square, and the error's.
        self.golden_rms: Numbers = np.nan_to_num(rows["golden_norm"] / np.sqrt(rows.size, dtype=float), posinf=0)
        self.rmse: Numbers = np.minimum(self.total, _MOST) * self.golden_rms
        np.copyto(self.rmse, rows["rmse"], where=rows.has("rmse"))

        self.mean_token, self.worst_token = (self._of_values(rows[name]) for name in ("mean_row_err", "max_row_err"))
        if rows.by_values.any():
            # A token's gradient may be zero but for rounding, as a first query's is. It is then 100% off, and harmless.
            most = self.total * np.sqrt(rows.size / rows.last_axis) / _SMALL_TOKEN
            np.minimum(self.worst_token, most, out=self.worst_token, where=rows.is_backward)

    def of_ordinary_tokens(self) -> Numbers:
        """Return the mean error by token, where a norm layer could bring it out from behind a few huge tokens."""
        rows = self._rows
        by_outliers = (self.worst_token > _UNRELATED) & (self.mean_token < self.worst_token / 2)
        return np.where(rows.is_backward | rows.is_parameter | by_outliers, 0, self.mean_token)

    def bias(self) -> Numbers:
        """Return the larger of two parts of the error: a wrong scale, and an offset that all elements share."""
        rows = self._rows
        shifted = np.minimum(np.abs(rows["target_mean"] - rows["golden_mean"]) / self.golden_rms, self.total)
        return np.maximum(self._of_values(np.abs(rows["err_alignment"]) * self.total), self._of_values(shifted))

    def worst_element(self) -> Numbers:
        """Return the largest error, against the golden's largest value."""
        return self._of_values(self._rows["max_abs_err"] / self._rows.golden_max_abs())

    def _of_values(self, measure: Numbers) -> Numbers:
        if not self._rows.by_values.any():
            return constant(0, len(measure))
        return narrow(np.where(self._rows.by_values, np.minimum(np.nan_to_num(measure), _MOST), 0))


def _capped(errors: Numbers, broken: Flags) -> Numbers:
    return np.where(broken | np.isnan(errors), math.inf, np.minimum(errors, _MOST))
