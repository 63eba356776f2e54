"""The marks that Ascend's quantiser, AMCT, leaves in the names of ops, also as file names spell them."""

import re

from tensordrift.ops.lookup import is_a

_QUANT = re.compile(r"(?<!_anti)_quant_layer|Ascend(Weight)?Quant|\.(weight_)?quant(?![a-z])|(?<!_anti)_quant$")
_DEQUANT = re.compile(r"_dequant_layer|_anti_quant_layer|AscendDequant|AntiQuant|\.(de|anti_)quant|_dequant$")


def quantises(*names: str) -> bool:
    """Return whether any of the names marks an op that turns real values into codes."""
    return any(map(_QUANT.search, names))


def dequantises(*names: str) -> bool:
    """Return whether any of the names marks an op that turns codes back into real values."""
    return any(map(_DEQUANT.search, names))


def takes_accumulators(name: str, op_type: str) -> bool:
    """Return whether the op's input is the integer sums of a quantised product."""
    return is_a(op_type, "dequantise") or name.endswith(("_dequant_layer", "AscendDequant", "_dequant"))
