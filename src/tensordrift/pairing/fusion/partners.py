"""One dumped tensor and the golden that the rules give it: compared, or skipped for a reason."""

from collections.abc import Sequence
from typing import NamedTuple

from tensordrift.formats.ascend.reading import Placed, holding
from tensordrift.formats.records import Tensor
from tensordrift.ops import amct
from tensordrift.ops.lookup import is_a
from tensordrift.pairing.fusion import quantisation
from tensordrift.pairing.fusion.aligning import as_produced, unpacked_for
from tensordrift.pairing.fusion.goldens import Goldens
from tensordrift.pairing.fusion.graph import Node, Source
from tensordrift.pairing.fusion.table import REASONS, Exclusion, unchosen
from tensordrift.settings import Quantisation
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import squeezed
from tensordrift.tensors.decoded import dequantise
from tensordrift.vocabulary import Role


class Partners(NamedTuple):
    target: Tensor | None
    golden: Tensor | None
    source: Source | None = None
    exclusion: Exclusion | None = None
    placed: Placed | None = None  # the target
    quantised: bool = False  # the target holds codes, and the golden real values

    @property
    def are_compared(self) -> bool:
        return all(
            tensor and tensor.view and not (tensor.skip or tensor.damage) for tensor in (self.target, self.golden)
        )

    def skipped(self, reason: str | None) -> "Partners":
        return self._replace(target=self.target and self.target._replace(skip=reason))


def settle(node: Node, found: Partners, goldens: Goldens, scales: Sequence[Quantisation]) -> Partners:
    """Return the two tensors made comparable, or skipped with a reason. `found` has them as they were dumped."""
    target, golden, source, exclusion = found[:4]
    assert target is not None
    if exclusion is Exclusion.UNCHOSEN:
        return found._replace(target=unchosen(target), golden=unchosen(golden))
    if exclusion in (Exclusion.INNER_NODE, Exclusion.L1_MEMBER):
        return found.skipped(REASONS[exclusion])
    if is_a(node.type, "quantise") if target.role is Role.OUTPUT else amct.takes_accumulators(node.name, node.type):
        found = found._replace(exclusion=(exclusion := exclusion or Exclusion.QUANT_EDGE))
    if (lack := goldens.lack(source)) or not (source and golden and golden.view and target.view):
        return found.skipped(REASONS[exclusion] if exclusion else lack)
    if theirs := goldens.placed.get(golden.name):
        golden = unpacked_for(golden, theirs, source.output, target.shape)
    target = _aligned(node, target, found.placed, golden, source)
    found = found._replace(target=target, golden=golden)
    if dtypes.is_discrete(golden.dtype) and golden.dtype == target.dtype:
        return found._replace(exclusion=None)
    if (source.output.codes or target.dtype == "int8") and quantisation.holds_real_values(source.output.origin, golden):
        if target.view and (entry := quantisation.scale_for(source, scales)):
            real = holding(target, dequantise(target.view, entry.scale, entry.offset))._replace(dtype=target.dtype)
            return found._replace(target=real, exclusion=None, quantised=True)
        return found._replace(quantised=True).skipped(quantisation.CODES)
    if source.node is not node and dtypes.is_discrete(target.dtype) and "FLOAT" in source.output.dtype:
        return found.skipped("a Cast made integers of it, and the rules give it the golden from before that")
    return found.skipped(REASONS[exclusion]) if exclusion else found


def _aligned(node: Node, target: Tensor, placed: Placed | None, golden: Tensor, source: Source) -> Tensor:
    if placed:
        target = unpacked_for(target, placed, source.output, golden.shape)
    if source.node is not node:
        target = as_produced(target, golden, source.output)
    if target.role is Role.INPUT and placed:
        if target.damage and source.node.is_constant:  # weights come in many layouts, and their errors show in outputs
            return target._replace(skip=target.damage, damage=None)
        if placed.sliced and squeezed(target.shape or ()) != squeezed(golden.shape or ()):
            return target._replace(skip="its slices do not add up to its golden's shape: they may overlap")
    return target
