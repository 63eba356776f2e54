"""Sketches: a tensor's values at a few positions, which depend only on its number of elements."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensordrift.errors import UnreadableError
from tensordrift.pairing.mapping.sightings import Sightings
from tensordrift.pairing.values.forms import PLAIN, SUM, Form, count_of, sources
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks, Shape, extent
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Role

SAMPLES = 256
_CLIPPED = 4  # of them. A massive activation would make all tensors that carry it look alike


class End(NamedTuple):
    """One side of a pair."""

    name: str
    form: Form = PLAIN


class Sketches:
    """Reads each tensor of one side when it is first asked for."""

    def __init__(self, sightings: Sightings) -> None:
        self.sightings, self._samples = sightings, dict[End, Array]()
        self._peaks: dict[str, float] = {}
        self.addends = _addends(sightings)

    def read(self, name: str, forms: Iterable[Form]) -> None:
        """Sample these forms of a tensor in one pass over it."""
        seen = self.sightings[name]
        if wanted := [form for form in forms if form != SUM and (seen.first, form) not in self._samples]:
            positions = np.concatenate([_positions(form, seen.view.shape) for form in wanted])
            values, self._peaks[seen.first] = _sampled(seen.view, positions, finds_peak=seen.is_activation)
            samples = values.reshape(-1, SAMPLES)
            self._samples |= {End(seen.first, form): each for form, each in zip(wanted, samples, strict=True)}

    def of(self, end: End) -> Array:
        if end.form == SUM:
            return self.of(End(end.name)) + self.of(End(self.addends[end.name]))
        self.read(end.name, [end.form])
        return self._samples[End(self.sightings[end.name].first, end.form)]

    def peak(self, end: End) -> float:
        """Return an activation's largest absolute value, which the samples miss; 0 if that of the form is unknown."""
        return self._peaks[self.sightings[end.name].first] if end.form.kind in ("", "transpose", "rotary") else 0

    def count(self, end: End) -> int:
        """Return its number of elements; 0 if the tensor has no such form."""
        is_there = end.form != SUM or end.name in self.addends
        return count_of(end.form, self.sightings[end.name].view.shape) if is_there else 0


def clipped(samples: Array) -> Array:
    """Return the sketches in float64, with their few largest values cut down to the next."""
    wide = samples.astype(np.float64)
    most = np.partition(np.abs(wide), -_CLIPPED - 1, axis=-1)[..., -_CLIPPED - 1, None]
    return np.asarray(np.where(most > 0, wide.clip(-most, most), wide))


def distance(ours: Array, theirs: Array) -> float:
    """Return the L2 distance of two sketches, over the larger of their spreads. Unrelated ones have about 1.4."""
    both = clipped(np.stack([ours, theirs]))
    apart, spread = math.dist(*both.tolist()), float(both.std(1).max()) * math.sqrt(SAMPLES)
    return apart and (apart / spread if spread else math.inf)


def _addends(sightings: Sightings) -> dict[str, str]:
    """Return the tensors that are returned with another of their shape, as a layer's output is with its residual."""
    found, before = {}, None
    for each in sightings.values():
        if each.tensor.role is Role.OUTPUT and each.name == each.first and not each.is_weight:
            if before and before.view.shape == each.view.shape:
                names = f"{before.name} {each.name}".lower()
                is_loose = not each.op.type and ("resid" in names or names.endswith(f"{before.name[:-2].lower()}.1"))
                if before.op is each.op or is_loose:
                    found[before.name] = each.name
            before = each
    return found


@lru_cache(maxsize=1 << 13)
def _positions(form: Form, shape: Shape) -> Array:
    count = count_of(form, shape)
    chosen = np.random.default_rng(count).choice(count, min(count, SAMPLES), replace=False)
    return sources(form, shape, np.resize(chosen, SAMPLES))


def _sampled(view: View, positions: Array, finds_peak: bool) -> tuple[Array, float]:
    """Return the values at row-major positions, and the peak or 0. Masks, NaN, Inf and a damaged file read as 0."""
    found, order, peak = np.zeros(len(positions), np.float32), np.argsort(positions), 0.0
    rising = positions[order]
    try:
        for box, start in Chunks.of(view.shape):
            first, stop = np.searchsorted(rising, [start, start + math.prod(extent(box))])
            if first < stop or finds_peak:
                with np.errstate(all="ignore"):
                    values = view.read(box).reshape(-1)
                    found[order[first:stop]] = values[rising[first:stop] - start].real
                    if finds_peak:
                        wide = values.astype(np.float32, copy=False)
                        peak = max(peak, float(np.abs(_unmasked(np.array([wide.min(), wide.max()]))).max()))
    except UnreadableError:
        return np.zeros_like(found), 0
    return _unmasked(found), peak


def _unmasked(values: Array) -> Array:
    return np.where(np.isfinite(values) & (values > dtypes.MASK), values, 0)
