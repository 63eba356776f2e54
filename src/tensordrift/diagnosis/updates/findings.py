"""The checks of an update, and what is said of a row that fails one."""

import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis import overrides
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, fingerprints
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.rows import Row, Rows
from tensordrift.diagnosis.updates import rounded, settings
from tensordrift.diagnosis.updates.limits import limits, weight_numbers
from tensordrift.diagnosis.updates.reductions import narrow_reductions
from tensordrift.diagnosis.verdict import kinds
from tensordrift.diagnosis.verdict.wording import percent
from tensordrift.metrics.updates import NEVER_MOVED, TARGET_STILL
from tensordrift.pairing.weights import part_of
from tensordrift.settings import Rules
from tensordrift.vocabulary import Check, Kind, Phase

# In the order of cause and effect: a row that fails after an earlier one, in the same update, only inherits.
CHECKS = (
    Check.OVERRIDE,
    Check.SETTINGS,
    Check.FINAL_GRADIENT,
    Check.LOCAL_ERROR,
    Check.NONFINITE,
    Check.REPLICA,
    Check.UPDATE,
)

_COPIES = 16  # round-offs, as float32 sums differ by their order
_SHOWS = 2  # an own error of over this many times the difference from the golden is that of the wrong formula
_UNCLIPPED = 1e-3
_PASSED_ON = 4  # times: a gradient that is so much further off than the others is the cause of their clipping
_ALIGNED = 0.8  # with the golden: such an error is mostly a scale, though it may differ from shard to shard
_UNREDUCED = "gradients were not reduced over the ranks", "unreduced"
_NO_CAUSE = " (look at clipping, the betas and the reduction, or give capture the optimizer)"


class Finding(NamedTuple):
    detail: str  # the evidence
    cause: str | None
    family: object  # findings of one family are one fault
    kind: str = Kind.OPTIMIZER


class Updates:
    """Arrays with an item a row. The rows are those of the phase `update`, gradients, and weights that changed."""

    def __init__(self, rows: Rows, rules: Rules, comes_first: Flags, unmoved: Flags) -> None:
        """`comes_first` marks the rows of an update that is recorded before its step's forward pass."""
        self._rows, self._rules, self._unmoved = rows, rules, unmoved
        self.is_recorded = rows.among("phase", Phase.UPDATE)
        self._parts = rows.mapped("name", lambda name: part_of(name or "") or "", object)
        self._weights = weight_numbers(rows)
        self.time: Numbers = rows["step"] + np.where(self.is_recorded & ~comes_first, 0.5, -0.5)
        # Steps that were not dumped have left their error in the gradients of the one that was.
        skipped_steps = rows["step"] - rows["update_from"] > 1
        self.reductions, until = narrow_reductions(rows, rules, self._weights), self.time + skipped_steps
        self._gradient_error, self.limit = limits(rows, rules, self._weights, until, self.reductions.errors)
        self.is_final_gradient = self.is_recorded & rows.is_gradient & rows.by_values & ~rows.is_cross_check
        self.is_measured: Flags = rows.has("update_err") & ~np.isnan(self.limit)
        self.ratio = self._own_ratios()
        self.errors = Errors(rows)
        self.fixed = overrides.apply(rows, self.errors, rules.overrides)
        self.failed: Indices = np.full(len(rows), -1)
        for check, fails in reversed(list(self._failures())):
            self.failed[fails & (~self.fixed.covered | (check is Check.OVERRIDE))] = CHECKS.index(check)
        self.is_allowed = np.zeros(len(rows), bool)  # it passes only for the rounding of a reduction
        if self.reductions.round_off:
            _, plain = limits(rows, rules, self._weights, until, np.zeros(len(rows)))
            errors = np.where(self.is_final_gradient, self.errors.total, rows["update_err"])
            self.is_allowed = (errors > plain) & (self.failed < 0)

    def notes(self) -> list[str]:
        classes = filter(None, map(settings.other_class, *self._unequal_settings()[1]))
        return [*dict.fromkeys(classes), *self.reductions.notes, *rounded.notes(self._rows, self.is_measured)]

    @property
    def excess(self) -> Numbers:
        """The part of each wrong final gradient's error that noise cannot explain; 0 for other rows."""
        fails = (self.failed == CHECKS.index(Check.FINAL_GRADIENT)) & np.isfinite(self.errors.total)
        return np.where(fails, (1 + self.errors.total) / (1 + self.limit) - 1, 0)

    def is_slightly_scaled(self, worst: float) -> Flags:
        """Return the final gradients that clipping by a common norm would scale so, if another were `worst` off."""
        is_scaled = np.abs(self._rows["err_alignment"]) > _ALIGNED
        found: Flags = (self.excess > 0) & (self._parts != "") & is_scaled & (_PASSED_ON * self.errors.total < worst)
        return found

    def weights_in(self, chosen: Flags | Indices) -> int:
        return len(np.unique(self._weights[chosen]))

    def of_same_weights(self, chosen: Flags) -> Flags:
        return np.isin(self._weights, self._weights[chosen])

    def finding(self, at: int, row: Row) -> Finding:
        check = CHECKS[self.failed[at]]
        if check is Check.OVERRIDE:
            return Finding(self.fixed.failures[at], None, check)
        if check is Check.SETTINGS:
            words = settings.difference(row["target_value"], row["golden_value"]) or ""
            return Finding(words, None, words)
        if check is Check.NONFINITE:
            return Finding("the update made NaN or Inf, where the golden's did not", None, check)
        if check is Check.REPLICA:
            return Finding(f"{row['check_detail']}: {percent(row['rel_l2'])} off", None, check, row["check_kind"])
        if check is Check.LOCAL_ERROR:
            own = f"its own error against {row['formula']} is {percent(row['local_rel_l2'])} of the update"
            return Finding(
                f"{own}, {self.ratio[at]:,.0f} times its rounding",
                row["local_cause"],
                row["local_cause"] and row["local_cause"][:8],
            )
        if self._unmoved[at]:
            return Finding(
                "this weight never moved: its statistics are as before, and the golden's are not", None, check
            )
        before = f"the backward pass's gradients {percent(self._gradient_error[at])} off at most"
        if check is Check.FINAL_GRADIENT:
            return Finding(f"{before}, and {self._final(row)}", *self._of_final_gradient(at, row))
        since = "" if row["update_from"] is None else f" since step {row['update_from']}"
        off = f"the update{since} {percent(row['update_err'])} off in a typical element"
        advice = _NO_CAUSE if since and not row["update_cause"] else ""
        detail = f"{before}, {off}, where {percent(self.limit[at])} is allowed{advice}"
        return Finding(detail, row["update_cause"], row["update_kind"])

    def _failures(self) -> Iterator[tuple[Check, Flags]]:
        rows, rules, recorded, error = self._rows, self._rules, self.is_recorded, self.errors.total
        yield Check.OVERRIDE, np.isin(np.arange(len(rows)), list(self.fixed.failures)) & recorded & ~rows.is_scalar
        differs, texts = self._unequal_settings()
        differs[differs] = [bool(words) for words in map(settings.difference, *texts)]
        yield Check.SETTINGS, differs
        yield Check.FINAL_GRADIENT, self.is_final_gradient & (np.isinf(error) | (error > self.limit))
        yield Check.LOCAL_ERROR, self.ratio > rules.margins.local
        yield Check.NONFINITE, recorded & rows.by_values & np.isinf(error)
        yield Check.REPLICA, recorded & rows.is_cross_check & rows.by_values & (error > _COPIES * rows.round_off())
        # To stand still is only 100% off, which the limit of a small weight may allow.
        is_still = rows.among("update_kind", NEVER_MOVED, TARGET_STILL) & (rows["update_err"] == 1)
        is_still &= np.isfinite(self.limit) & ~rows.has("noise_update_err")
        yield Check.UPDATE, (rows["update_err"] > self.limit) | is_still | self._unmoved

    def _unequal_settings(self) -> tuple[Flags, list[list[str | None]]]:
        """Return the rows of settings whose texts differ, and each side's texts."""
        differs = (self._parts == "settings") & self._rows.is_scalar & ~self.errors.identical
        return differs, [self._rows.take(f"{side}_value", np.flatnonzero(differs)) for side in ("target", "golden")]

    def _own_ratios(self) -> Numbers:
        """Return each recomputed update's own error over its rounding; NaN where its formula is in doubt."""
        rows = self._rows
        is_doubted = rows["local_rel_l2"] > np.maximum(_SHOWS * rows["update_rel_l2"], rows["local_rounding"])
        return np.where(self.is_recorded & ~is_doubted, rows["local_rel_l2"] / rows["local_rounding"], np.nan)

    def _final(self, row: Row) -> str:
        whose = "the gradient that the optimizer saw" if part_of(row["name"]) else "the gradient reduced over the ranks"
        return f"{whose} holds NaN or Inf" if row["n_nonfinite_diff"] else f"{whose} {percent(row['rel_l2'])} off"

    def _of_final_gradient(self, at: int, row: Row) -> tuple[str | None, object]:
        """Return the cause of a final gradient's error, and its family."""
        rows, alignment = self._rows, row["err_alignment"] or 0
        beside = rows.only(np.flatnonzero(self._of_weight == self._of_weight[at])).arrow.to_pylist()
        clipping: Row = next((each for each in beside if part_of(each["name"]) == "clipping"), {})
        ours, theirs = (_number(clipping.get(f"{side}_value")) for side in ("target", "golden"))
        copies = (each for each in beside if each["check_kind"] and each["name"] == row["name"])
        if not part_of(row["name"]) and any((each["rel_l2"] or 0) > row["rel_l2"] / 2 for each in copies):
            return _UNREDUCED
        if (by_rank := clipping.get("target_value") or "").startswith("[") and theirs < 1 - _UNCLIPPED:
            factors = json.loads(by_rank)
            how = f"by {min(factors):.3g} to {max(factors):.3g}, where the golden's were {_clipped(theirs, 2, '')}"
            return f"gradients were clipped by rank, each by its own norm: {how}", "clipping by rank"
        if not ours and theirs:
            return "gradients were set to zero before the optimizer's step", "zero"
        ratio, factor = ours / (theirs or math.nan), 1 + alignment * row["rel_l2"]
        if abs(alignment) > _ALIGNED and abs(ratio - factor) < abs(ratio - 1) / 2:
            return (
                f"gradients were {_clipped(ours, theirs)} where the golden's were {_clipped(theirs, ours, '')}",
                "clipping",
            )
        own: Row = next((each for each in reversed(beside) if each["phase"] == Phase.BACKWARD), {})
        is_kept = [
            math.isclose(own.get(norm) or 0, row[norm] or 0, rel_tol=1e-6) for norm in ("target_norm", "golden_norm")
        ]
        if is_kept == [True, False] and abs(alignment) < _ALIGNED:
            return _UNREDUCED
        scaled = kinds.from_metrics(row, self.limit[at], len(rows.codes("rank")[1]))
        return (scaled[1], scaled[0]) if scaled else (None, None)

    @cached_property
    def _of_weight(self) -> Indices:
        """A number for each weight in each rank-step."""
        return fingerprints([*(self._rows.codes(name)[0] for name in ("step", "rank", "model")), self._weights])


def _clipped(factor: float, other: float, verb: str = "clipped ") -> str:
    if abs(factor - 1) < _UNCLIPPED < abs(other - 1):
        return f"not {verb}".strip()
    digits = max(2, 1 - math.floor(math.log10(abs(factor / other - 1))))
    return f"{'scaled ' if factor > 1 else verb}by {factor:.{digits}g}"


def _number(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:
        return math.nan
