"""Fixed limits by name, for those who must have them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensordrift import patterns
from tensordrift.diagnosis.arrays import Flags, Indices, Numbers
from tensordrift.diagnosis.measures.errors import Errors
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.settings import Override


class Fixed(NamedTuple):
    covered: Flags  # the rows that an override decides
    failures: dict[int, str]
    problems: list[str]
    notes: list[str]


def matched(rows: Rows, overrides: Sequence[Override]) -> Iterator[tuple[Override, Indices]]:
    """Yield each override, with the rows for which it is the first to match."""
    if not overrides:
        return

    def first(name: str | None) -> int:
        return next((at for at, each in enumerate(overrides) if patterns.matches(each.match, name or "")), -1)

    chosen = rows.mapped("name", first, int)
    for at, override in enumerate(overrides):
        yield override, np.flatnonzero((chosen == at) & (rows.compared | rows.is_alone) & ~rows.is_cross_check)


def is_settled(rows: Rows, override: Override) -> tuple[Flags, Flags]:
    """Return the rows that surely keep to atol and rtol, and those that surely do not. The rest need a second look.

    `excess` is the largest abs(d) - rtol * abs(g), for the rtol that it was measured with. It falls as rtol grows.
    """
    atol, rtol = override.atol or 0.0, override.rtol or 0.0
    largest, excess, measured_with = rows["max_abs_err"], rows["excess"], rows["excess_rtol"]
    keeps = ~(largest > atol) | ((excess <= atol) & (measured_with <= rtol))
    breaks = (largest > atol + rtol * rows.golden_max_abs()) | ((excess > atol) & (measured_with >= rtol))
    return keeps, breaks


def apply(rows: Rows, errors: Errors, overrides: Sequence[Override], whole: Whole = AT_ONCE) -> Fixed:
    """Return the rows that the overrides decide, and why each that fails does."""
    fixed = Fixed(np.zeros(len(rows), bool), {}, [], [])
    for override, where in matched(rows, overrides):
        if alone := np.count_nonzero(rows.is_alone[where]):
            fixed.problems.append(f"The override {override.match!r} matches {alone:,} tensors that have no partner.")
        where = where[rows.compared[where]]
        if not whole.any(f"a match of {override.match}", len(where)):
            fixed.notes.append(f"The override {override.match!r} matches no tensor that was compared.")
        fixed.covered[where] = True
        conditions = [(np.isinf(errors.total), "NaN or Inf on one side")]
        unknown = rows.by_statistics.copy()
        if override.exact:
            conditions.append((~errors.identical & (~rows.by_statistics | (errors.total > 0)), "not exactly equal"))
        if override.rel_l2 is not None:
            conditions.append((errors.total > override.rel_l2, f"rel_l2 is above {override.rel_l2:g}"))
        if override.cosine is not None:
            low = ~(rows["cosine"] >= override.cosine) & ~errors.identical & ~rows.by_statistics
            conditions.append((low, f"the cosine is below {override.cosine:g}"))
        if override.atol is not None or override.rtol is not None:
            keeps, breaks = is_settled(rows, override)
            limits = f"atol {override.atol or 0:g} and rtol {override.rtol or 0:g}"
            conditions.append(
                (np.where(rows.by_values, breaks, ~rows.by_statistics & ~errors.identical), f"outside {limits}")
            )
            unknown |= rows.by_values & ~keeps & ~breaks
        lacking = np.zeros(len(rows), bool)
        for name, values, most, cause in _of_distributions(rows, override):
            conditions.append((rows.has(name) & ~(values <= most), cause))
            lacking |= ~rows.has(name)
        if count := np.count_nonzero(lacking[where]):
            fixed.problems.append(
                f"The override {override.match!r} sets a limit that {count:,} tensors have no measure for, such as "
                f"{rows.take('name', where[lacking[where]][:1])[0]}. Match only logits, or declare them in `logits`."
            )
        for failed, cause in reversed(conditions):
            reason = f"{cause}, by the override {override.match!r}"
            fixed.failures.update(dict.fromkeys(where[failed[where]].tolist(), reason))
            unknown &= ~failed
        if count := np.count_nonzero(unknown[where]):
            fixed.problems.append(
                f"The override {override.match!r} cannot be checked on {count:,} tensors without their values. "
                "Compare dumps of tensors with it."
            )
    return fixed


def _of_distributions(rows: Rows, override: Override) -> Iterator[tuple[str, Numbers, float, str]]:
    """Yield each column that the override limits, with values, the most that they may be, and words for a failure."""
    for name in "softmax_kl", "logprob_gap":
        if (most := getattr(override, name)) is not None:
            yield name, rows[name], most, f"{name} is above {most:g}"
    if (least := override.top_agreement) is not None:
        yield "top_agreement", -rows["top_agreement"], -least, f"top_agreement is below {least:g}"
    if (most := override.importance_ratio) is not None:
        yield (
            "importance_ratio",
            np.abs(rows["importance_ratio"] - 1),
            most,
            f"importance_ratio is over {most:g} from 1",
        )
