"""Measuring a pair of tensors: a compiled kernel over chunks, and the metrics that follow from its sums."""
