"""The allowance for log-probabilities, which are float32 whatever the model computes in."""

import numpy as np

from tensordrift.diagnosis.checks import TINY
from tensordrift.diagnosis.facts import Facts
from tensordrift.diagnosis.tolerance import Allowed, Tolerance, waived
from tensordrift.metrics.distributions import BY_CHANCE, CLEAR_TREND, DEVIATION
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Check

_NAMED = r"(?i)(log_?prob(abilitie)?s?|logps)([^a-z/][^/]*)?$"
_BFLOAT16 = dtypes.round_off("bfloat16")
# In nats. bfloat16 holds a logit of 16 to 32 in steps of 0.125. benchmarks/logprobs.py measures what that gives.
_MEAN_GAP, _WORST_GAP = 0.125, 1.0
_WAIVED = waived(Check.GROWTH, Check.BOUND, Check.BIAS, Check.WORST_TOKEN, Check.WORST_ELEMENT, Check.DISTRIBUTION)
_WAIVED |= waived(Check.NONFINITE)  # those of the tokens that count would show in the gaps


def log_probabilities(run: Facts, _: Tolerance) -> Allowed:
    """Return a waiver for log-probabilities whose gaps are those of rounded logits: small, and with no drift or trend.

    Where nothing tells the logits' precision, it is taken for bfloat16.
    """
    rows = run.rows
    is_measured = rows.has("logprob_gap") | rows.has("softmax_kl")
    named = rows.named(is_measured, _NAMED)
    if not (where := named | (is_measured & ~rows.has("softmax_kl"))).any():
        return Allowed(where)
    telling = rows.is_real & ~where & (rows.size >= TINY) & (~run.errors.identical | rows.has("op_type"))
    is_told = run.upstream.any("a precision", telling) | bool(run.rules.precision)
    coarse = np.where(is_told, np.minimum(run.noise.floor / _BFLOAT16, 1), 1)
    gap, root = rows["logprob_gap"], np.sqrt(rows["logprob_count"])
    deviation = DEVIATION * gap
    # A sampler favours the tokens that its own noise made likelier, which gives a drift and a trend of that order.
    of_chosen = (gap > 0) & (gap <= coarse * _MEAN_GAP) & (rows["logprob_worst"] <= coarse * _WORST_GAP)
    of_chosen &= np.abs(np.log(rows["importance_ratio"])) <= deviation * (BY_CHANCE / root + deviation)
    of_chosen &= ~(np.abs(rows["logprob_trend"]) > np.maximum(CLEAR_TREND, deviation * root))
    of_chosen &= rows["logprob_drift"] <= deviation
    most = coarse * _MEAN_GAP
    of_all = (rows["softmax_kl"] <= most**2 / 2) & (rows["rmse"] <= 2 * most) & (rows["max_abs_err"] <= 2 * _WORST_GAP)
    of_all &= rows["n_nonfinite_diff"] == 0
    return Allowed(where & np.where(rows.has("softmax_kl"), of_all, of_chosen), factors=_WAIVED)


ALLOWANCES = (log_probabilities,)
