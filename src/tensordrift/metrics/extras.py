"""Measures that need a tensor whole, and so are made only on request: the KL divergence, and plug-ins' metrics."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tensordrift import plugins
from tensordrift.metrics import fills, kernel, sums
from tensordrift.metrics.divergence import kl_divergence
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Box, Chunks
from tensordrift.tensors.transforms import Derived
from tensordrift.tensors.views import Array, View

_KEPT_BYTES = 64 << 20  # a smaller pair stays in memory between the passes, so it is unpacked only once


class Custom(NamedTuple):
    metric: str
    value: float | None
    text: str | None  # the value as the plug-in gave it
    note: str | None


class Found(NamedTuple):
    kl: float | None
    custom: list[Custom]


@dataclass(frozen=True)
class Extras:
    kl: bool = False
    scripts: Mapping[str, str] = field(default_factory=dict)  # by the metric's name
    arguments: Mapping[str, Mapping[str, object]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.kl or bool(self.scripts)

    def measure(self, target: View, golden: View) -> tuple[sums.Sums, Found]:
        """Return the kernel's records of all chunks, and the extras."""
        chunks, kl = Chunks.of(target.shape), None
        if self.kl and target.nbytes + golden.nbytes <= _KEPT_BYTES:
            target, golden = (_Kept(view.dtype, view.shape, view, {}) for view in (target, golden))
        records = kernel.measure(target, golden, chunks, range(chunks.count))
        if self.kl:
            [merged] = sums.combine(records, np.zeros(1, np.intp))
            floors = dtypes.lowest(target.dtype), dtypes.lowest(golden.dtype)
            kl = kl_divergence(_flat(target, golden, chunks, records), merged, floors)
        return records, Found(kl, [self._custom(name, target, golden) for name in self.scripts])

    def _custom(self, name: str, target: View, golden: View) -> Custom:
        files = {"my_output_dump_file": next(target.paths(), ""), "ground_truth_dump_file": next(golden.paths(), "")}
        kind = "Scalar" if set(target.shape) <= {1} else "Tensor"
        with np.errstate(all="ignore"):
            arrays = [view.read_all().real.astype(np.float32, order="C").ravel() for view in (target, golden)]
        try:
            result = plugins.function_in(self.scripts[name])(
                *arrays, {**files, "shape_type": kind, **self.arguments.get(name, {})}
            )
            value, note = result if isinstance(result, tuple | list) else (result, None)
        except Exception as error:
            return Custom(name, None, None, f"the plug-in failed: {error!r:.200}")
        return Custom(name, _number(value), str(value), str(note) if note else None)


@dataclass(frozen=True)
class _Kept(Derived):
    chunks: dict[tuple[int, ...], Array]

    def read(self, box: Box) -> Array:
        key = tuple([edge for side in box for edge in (side.start, side.stop)])
        if key not in self.chunks:
            self.chunks[key] = np.asarray(self.source.read(box), order="C")
        return self.chunks[key]


def _flat(target: View, golden: View, chunks: Chunks, records: sums.Sums) -> Iterator[tuple[Array, Array]]:
    for (box, _), has_masks in zip(chunks, records["n_masked"], strict=True):
        t, g = target.read(box).ravel(), golden.read(box).ravel()
        yield (has_masks and fills.masked(t, g, target, golden)) or (t, g)


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
