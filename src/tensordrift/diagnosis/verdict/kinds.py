"""The kinds of fault that stored measurements tell. One is stated only when undoing it leaves only noise."""

import math

from tensordrift.diagnosis.rows import Row
from tensordrift.metrics.distributions import CLEAR_TREND
from tensordrift.vocabulary import Kind

Named = tuple[Kind, str]  # with a few words on it

_ONE_SIDED = 0.9  # of the mean gap
_UNSURE = 2e-3  # of the error: what the stored sums cannot tell
_CLEARLY = 0.9  # where a scale fits too, an offset must leave less than this share of what that leaves


def from_metrics(row: Row, noise: float, ranks: int = 1) -> Named | None:
    """Return the kind that a row's measurements show, if any: constant, offset or scaled."""
    error = row["rel_l2"]
    if not (error and row["n"]) or row["n_nonfinite_diff"]:
        return None
    if row["n"] > 1 and row["target_min"] == row["target_max"] and row["golden_min"] != row["golden_max"]:
        return Kind.CONSTANT, f"every element is {row['target_min'] + 0.0:g}"
    if not math.isfinite(error):
        return None
    if row["logprob_trend"] is not None and (named := _of_log_probabilities(row)):
        return named
    shift, scaled = row["target_mean"] - row["golden_mean"], (row["err_alignment"] or 0) * error
    shifted = shift * math.sqrt(row["n"]) / row["golden_norm"]
    after_scale, after_offset = (error * math.sqrt(1 - min(abs(part / error), 1) ** 2) for part in (scaled, shifted))
    noise = min(max(noise, _UNSURE * error), error / 2)
    if after_offset <= noise and after_offset < _CLEARLY * after_scale:
        return Kind.OFFSET, f"offset by {shift:.3g}"
    if scaled != -1 and after_scale <= noise * max(abs(1 + scaled), 1) and after_scale < abs(1 + scaled) / 2:
        digits = max(3, 2 - math.floor(math.log10(abs(scaled))))
        return Kind.SCALED, f"scaled by {1 + scaled:#.{digits}g}".rstrip(".") + _familiar(1 + scaled, row, ranks)
    return None


def _of_log_probabilities(row: Row) -> Named | None:
    """Return what the gaps of the chosen tokens' log-probabilities point to."""
    if abs(shift := row["target_mean"] - row["golden_mean"]) > _ONE_SIDED * row["logprob_gap"] > 0:
        side = "target" if shift > 0 else "golden"
        return (
            Kind.OFFSET,
            f"nearly every token is likelier in the {side}, by {abs(shift):.2g}, as after top-k or top-p",
        )
    if abs(row["logprob_trend"]) > CLEAR_TREND and not (row["logprob_drift"] or 0) > row["logprob_gap"]:
        moved, how = ("lost", "higher") if row["logprob_trend"] > 0 else ("gained", "lower")
        return (
            Kind.SCALED,
            f"likely tokens have {moved} against unlikely ones, as at a {how} temperature than the golden's",
        )
    return None


def _familiar(factor: float, row: Row, ranks: int) -> str:
    width = row["shape"][-1] if row["shape"] else 1
    for value, name in ((ranks, "the number of ranks"), (math.sqrt(width), f"the square root of its width, {width}")):
        for candidate, prefix in ((value, ""), (1 / value, "1 over ")):
            if value > 1 and math.isclose(factor, candidate, rel_tol=0.01):
                return f", which is {prefix}{name}"
    return ""
