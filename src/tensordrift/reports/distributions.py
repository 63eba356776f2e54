"""What a run's logits say of its distributions."""

import numpy as np
import pyarrow as pa

from tensordrift.columns import numbers

COLUMNS = ("softmax_kl", "top_agreement", "logprob_gap", "importance_ratio")  # of `tensors`


def distributions(tensors: pa.Table) -> str | None:
    """Return the means over all tensors of logits and log-probabilities, in words; or None if the run has none."""
    means = {}
    for name in (each for each in COLUMNS if tensors[each].null_count < len(tensors)):
        with np.errstate(all="ignore"):
            means[name] = float(numbers(tensors[name].drop_null()).mean())
    words = []
    if "softmax_kl" in means:
        agreement = "all" if means["top_agreement"] == 1 else f"{means['top_agreement']:.1%} of"
        words.append(
            f"KL divergence {means['softmax_kl']:.2g} nats per token; the top token agrees at {agreement} positions"
        )
    if "logprob_gap" in means:
        gap, ratio = means["logprob_gap"], means["importance_ratio"]
        words.append(f"the next token's log-probability is {gap:.2g} nats off; importance ratio {ratio:.4f}")
    return "; ".join(words) or None
