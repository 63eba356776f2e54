"""Attention masks, which hold each dtype's lowest number and would swamp every sum."""

import math


def is_mask(target: float, golden: float, target_floor: float, golden_floor: float) -> bool:
    """Whether both sides mean "masked out" here. The floors are the lowest numbers of the two dtypes.

    A mask that was cast, or had a score added, no longer holds its dtype's floor. So the floor of bfloat16 and float32,
    which no real activation reaches, also matches -Inf and the neighbourhood of float16's floor.
    """
    if target == target_floor and golden == golden_floor:
        return True
    low, high = min(target, golden), max(target, golden)
    if math.isnan(target) or math.isnan(golden):
        return False
    if -3.41e38 < high < -3.38e38:
        return low > -3.41e38 or low == -math.inf
    return -3.41e38 < low < -3.38e38 and -65536 <= high < -64000
