"""The columns of the files that `msprobe compare` writes."""

from enum import StrEnum


class Mode(StrEnum):
    TENSOR = "tensor"
    STATISTICS = "statistics"
    MD5 = "md5"


NAME, GOLDEN_NAME = "NPU Name", "Bench Name"
ABSENT = "N/A"
SIDES = ("NPU", "Bench")
OF_SIDES = tuple(f"{side} {what}" for what in ("Name", "Dtype", "Tensor Shape", "Requires_grad") for side in SIDES)
STATISTICS = tuple(f"{side} {what}" for side in SIDES for what in ("max", "min", "mean", "l2norm"))
GRADIENTS_AGREE = "Requires_grad Consistent"
PERCENTAGES = ("MaxRelativeErr", "MinRelativeErr", "MeanRelativeErr", "NormRelativeErr")  # of the statistics mode
# With the column of `tensors` that holds each.
TENSOR_METRICS = {
    "Cosine": "cosine",
    "EucDist": "l2_dist",
    "MaxAbsErr": "max_abs_err",
    "MaxRelativeErr": "max_rel_err",
    "One Thousandth Err Ratio": "within_1e3",
    "Five Thousandths Err Ratio": "within_5e3",
}
METRICS = {
    Mode.TENSOR: tuple(TENSOR_METRICS),
    Mode.STATISTICS: ("Max diff", "Min diff", "Mean diff", "L2norm diff", *PERCENTAGES),
    Mode.MD5: ("NPU MD5", "BENCH MD5"),
}
VERDICTS = ("Result", "Accuracy Reached or Not", "Err_message")  # the second is the first's older name
