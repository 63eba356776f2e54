"""What the kernel records of a chunk, and how the records of a tensor's chunks combine.

Records hold norms and cosines, not sums of squares, so that no finite tensor overflows or underflows them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Sums = NDArray[np.void]
Numbers = NDArray[np.float64]

FLOAT32, BFLOAT16, FLOAT16 = range(3)  # the kinds of chunk that the fast pass reads
BLOCK = 4096  # the elements that it widens at a time
TOTALS = 11  # its running sums

_COUNTS = (
    *("n", "n_masked", "n_diff", "n_nonfinite_diff", "n_within_1e3", "n_within_5e3", "n_rows"),
    *("target_nan", "target_inf", "golden_nan", "golden_inf"),
)
_TOTALS = ("sum_rel_err", "sum_row_err")
_MAXIMA = ("max_abs_err", "max_rel_err", "max_row_err", "target_max", "golden_max")
_MINIMA = ("target_min", "golden_min")
_NORMS = ("l2_dist", "target_norm", "golden_norm")
_MEANS = ("mean_abs_err", "target_mean", "golden_mean")
_OTHERS = ("target_std", "golden_std", "cosine", "err_alignment", "err_concentration")

SUMS = np.dtype(
    [(name, np.int64) for name in (*_COUNTS, "worst_index")]
    + [(name, np.float64) for name in (*_TOTALS, *_MAXIMA, *_MINIMA, *_NORMS, *_MEANS, *_OTHERS)]
)


def combine(chunks: Sums, starts: NDArray[np.intp]) -> Sums:
    """Return one record a tensor. `chunks` is in tensor order, then chunk order; `starts` gives each tensor's first."""
    if len(starts) == len(chunks):
        return chunks
    combined = np.zeros(len(starts), SUMS)
    owner = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(chunks)))

    def total(terms: Numbers) -> Numbers:
        return np.add.reduceat(terms, starts)

    def share(name: str) -> Numbers:
        return ratio(chunks[name], combined[name][owner])

    with np.errstate(all="ignore"):
        folds = (np.add, _COUNTS + _TOTALS), (np.maximum, _MAXIMA), (np.minimum, _MINIMA), (np.hypot, _NORMS)
        for fold, names in folds:
            for name in names:
                combined[name] = fold.reduceat(chunks[name], starts)
        for name in _MEANS:
            combined[name] = total(chunks[name] * share("n"))
        for side in ("target", "golden"):
            spread = np.hypot(chunks[f"{side}_std"], chunks[f"{side}_mean"] - combined[f"{side}_mean"][owner])
            combined[f"{side}_std"] = np.hypot.reduceat(spread * np.sqrt(share("n")), starts)
        combined["cosine"] = total(chunks["cosine"] * share("target_norm") * share("golden_norm"))
        combined["err_alignment"] = total(chunks["err_alignment"] * share("l2_dist") * share("golden_norm"))
        combined["err_concentration"] = total(chunks["err_concentration"] * share("l2_dist") ** 4)
    holds_worst = (chunks["max_abs_err"] == combined["max_abs_err"][owner]) & (chunks["n"] > 0)
    combined["worst_index"] = np.minimum.reduceat(np.where(holds_worst, chunks["worst_index"], 2**62), starts)
    return combined


def ratio(above: NDArray[Any], below: NDArray[Any]) -> Numbers:
    """Return above / below, and 0 where below is 0."""
    quotient: Numbers = np.divide(above, below, out=np.zeros(len(above)), where=below != 0)
    return quotient
