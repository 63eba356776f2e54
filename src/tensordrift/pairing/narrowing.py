"""Reading less than everything, under any way of pairing."""

from dataclasses import replace

from tensordrift.formats.records import Tensor, Trace
from tensordrift.pairing.evidence import basis
from tensordrift.pairing.traces import Paired, Pairing, TensorPair
from tensordrift.tensors.transforms import crop, reshape
from tensordrift.vocabulary import UNREAD


def narrowed(pairing: Pairing, elements: int | None) -> Pairing:
    """Return a pairing that reads the first `elements` of each tensor: with None all, and with 0 none."""
    return pairing if elements is None else _Narrowed(pairing, elements)


class _Narrowed:
    def __init__(self, pairing: Pairing, elements: int) -> None:
        self._pairing, self._elements = pairing, elements

    def __call__(self, target: Trace, golden: Trace) -> Paired:
        paired = self._pairing(target, golden)
        return replace(paired, ops=[op._replace(tensors=list(map(self._narrowed, op.tensors))) for op in paired.ops])

    def _narrowed(self, pair: TensorPair) -> TensorPair:
        target, golden = pair
        if not (target and golden and basis(target, golden, "").evidence):
            return pair
        return (self._head(target), self._head(golden)) if self._elements else (target._replace(skip=UNREAD), golden)

    def _head(self, tensor: Tensor) -> Tensor:
        if tensor.view is None:
            return tensor
        flat = reshape(tensor.view, (-1,))
        return tensor._replace(view=crop(flat, (slice(0, min(flat.shape[0], self._elements)),)))
