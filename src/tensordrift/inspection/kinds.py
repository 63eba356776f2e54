"""The kinds of fault that take a second look at the pair. One is stated only when undoing it leaves only noise."""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from tensordrift.diagnosis.arrays import fingerprints
from tensordrift.diagnosis.rows import Row
from tensordrift.diagnosis.verdict.kinds import Named
from tensordrift.inspection.profile import ErrorProfile, error_profile, widened
from tensordrift.metrics import kernel
from tensordrift.pairing.parts import number_ranges
from tensordrift.tensors import dtypes
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.transforms import permute, reshape
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Kind

_MOST_IN_MEMORY = 1 << 23  # elements
_MOST_MATCHED = 4096  # slices along an axis
_SHUFFLED = 0.3  # a smaller error is too near the golden in any order for sorting to tell
_SAME_NORM = 1e-5
_LOCAL = 0.25  # of an axis


def from_values(target: View, golden: View, row: Row, noise: float) -> Named | None:
    """Return the kind that the values show, if any: transposed, reordered or localised. Or else a clue."""
    error, size = row["rel_l2"], math.prod(target.shape)
    if not (error and math.isfinite(error) and size > 1):
        return None
    noise = min(noise, error / 2)
    for how, turned in _transposes(golden):
        if _is_within(target, turned, noise, row["golden_norm"]):
            return Kind.TRANSPOSED, how
    same_norm = abs(row["target_norm"] / row["golden_norm"] - 1) <= max(noise, _SAME_NORM)
    small = size <= _MOST_IN_MEMORY and "complex" not in target.dtype + golden.dtype
    if same_norm and small and (axis := _reordered_axis(*_loaded(target, golden), noise)) is not None:
        return Kind.REORDERED, f"the same values, in another order along axis {axis}"
    sortable = same_norm and small and error > _SHUFFLED
    if (same_norm and _same_bag(target, golden)) or (sortable and _same_when_sorted(*_loaded(target, golden), noise)):
        return Kind.REORDERED, "the same values, in another order"
    found = error_profile(target, golden, row)
    if where := _where(found, size, noise):
        return Kind.LOCALISED, where
    return (Kind.UNEXPLAINED, "; ".join(clues)) if (clues := list(_clues(found))) else None


def _transposes(golden: View) -> Iterator[tuple[str, View]]:
    shape = golden.shape
    for first, second in combinations([axis for axis, size in enumerate(shape) if size > 1][-4:], 2):
        axes = list(range(len(shape)))
        axes[first], axes[second] = second, first
        if shape[first] == shape[second]:
            yield f"axes {first} and {second} are transposed", permute(golden, axes)
        else:
            how = f"axes {first} and {second} are transposed, under the old shape"
            yield how, reshape(permute(golden, axes), shape)
            yield how, permute(reshape(golden, [shape[axis] for axis in axes]), axes)


def _is_within(target: View, golden: View, noise: float, norm: float) -> bool:
    """Return whether the relative error is within `noise`. A wrong guess is dropped after its first chunk."""
    chunks, distance = Chunks.of(target.shape), 0.0
    for index in range(chunks.count):
        [sums] = kernel.measure(target, golden, chunks, range(index, index + 1))
        distance = math.hypot(distance, sums["l2_dist"])
        if distance > noise * norm or sums["n_nonfinite_diff"]:
            return False
    return True


def _loaded(target: View, golden: View) -> tuple[Array, Array]:
    with np.errstate(all="ignore"):
        t, g = (np.nan_to_num(view.read_all().astype(np.float32), posinf=0, neginf=0) for view in (target, golden))
        is_padding = (t <= dtypes.MASK) & (g <= dtypes.MASK)
        t, g = np.where(is_padding, 0, t), np.where(is_padding, 0, g)
        largest = np.abs(g).max() or 1
        return t / largest, g / largest


def _reordered_axis(t: Array, g: Array, noise: float) -> int | None:
    """Return an axis along which the target's slices are the golden's in another order, if there is one."""
    for axis, size in enumerate(t.shape):
        if not 1 < size <= min(_MOST_MATCHED, t.size // 4):
            continue
        ours, theirs = (np.moveaxis(each, axis, 0).reshape(size, -1) for each in (t, g))
        sample = slice(None, None, max(ours.shape[1] // 128, 1) | 1)
        closeness = ours[:, sample] @ theirs[:, sample].T - (theirs[:, sample] ** 2).sum(1) / 2
        partners = closeness.argmax(1)
        if len(set(partners.tolist())) == size and np.linalg.norm(ours - theirs[partners]) <= noise * np.linalg.norm(g):
            return axis
    return None


def _same_bag(target: View, golden: View) -> bool:
    """Return whether both hold exactly the same values once rounded alike. A sum of their hashes knows no order."""
    coarser = dtypes.to_numpy(max(target.dtype, golden.dtype, key=dtypes.round_off))

    def hashed(view: View) -> int:
        total = 0
        for box, _ in Chunks.of(view.shape):
            with np.errstate(all="ignore"):
                words = (widened(view.read(box).astype(coarser)) + 0.0).ravel().view(np.int64)
            total += int(fingerprints([words]).sum())
        return total % 2**64

    return hashed(target) == hashed(golden)


def _same_when_sorted(t: Array, g: Array, noise: float) -> bool:
    """Return whether the sorted values are far nearer each other than two samples of one distribution would be."""
    distance = np.linalg.norm(np.sort(t, None) - np.sort(g, None)) / np.linalg.norm(g)
    return bool(distance <= min(noise, 0.2 / math.sqrt(t.size)))


def _where(found: ErrorProfile, size: int, noise: float) -> str | None:
    places = []
    for axis, sums in found.axes.items():
        outliers = sums.outliers(noise)
        if 0 < len(outliers) <= max(_LOCAL * len(sums.errors), 1):
            places.append(f"{ranges_in_brief(outliers.tolist())} of axis {axis}")
    if places:
        return "only at index " + ", and ".join(places)
    left = found.error - np.cumsum([(element.error / found.scale) ** 2 for element in found.worst[: size // 20]])
    enough = np.flatnonzero(left <= noise**2 * found.golden + 1e-9 * found.error)
    if not len(enough):
        return None
    return f"only in {enough[0] + 1:,} of {size:,} elements, the worst at {list(found.worst[0].place)}"


def _clues(found: ErrorProfile) -> Iterator[str]:
    """Yield where along each axis the error is largest, though it lies elsewhere too."""
    for axis, sums in found.axes.items():
        if (onset := sums.onset()) is not None:
            yield f"far more from index {onset} on, along axis {axis}"
        elif len(off := sums.standing_out()) and 2 * sums.errors[off].sum() > sums.errors.sum():
            yield f"mostly at index {ranges_in_brief(off.tolist())} of axis {axis}"


def ranges_in_brief(indices: list[int], most: int = 6) -> str:
    ranges = number_ranges(indices).split(", ")
    return ", ".join(ranges[:most]) + (f" and {len(ranges) - most} more" if len(ranges) > most else "")
