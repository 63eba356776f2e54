"""A noise run: the golden's code in the target's precision. It goes through the same stages, as extra rank-steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from tensordrift.errors import InputError
from tensordrift.formats.records import Dump, Part
from tensordrift.pairing.mapping.mapped import NameMapping
from tensordrift.pairing.parts import RankStep, pair_parts
from tensordrift.pipeline.run import Workplace
from tensordrift.store import arrow, schema
from tensordrift.vocabulary import Status

_KEY = ("golden_step", "golden_rank", "model", "golden_name")


def noise_rank_steps(noise: Dump, golden: Dump, rank_steps: Sequence[RankStep], mapping: NameMapping) -> list[RankStep]:
    """Return the noise run's rank-steps for the golden's compared parts, each with the key of the rows it serves."""
    pairs = defaultdict(list)
    for pair in pair_parts(noise, golden):
        if pair.target and pair.golden:
            pairs[_place(pair.golden, whole=False)].append(pair)
            pairs[_place(pair.golden, whole=True)].append(pair)
    # It has the golden's names, and so needs of a mapping only what says which positions count.
    pairing = NameMapping(padding=mapping.padding)
    served = dict.fromkeys((_place(u.golden, u.whole_golden), u.model, u.whole_golden) for u in rank_steps if u.golden)
    alike = {name: any(getattr(each, name) for each in rank_steps) for name in ("recomputes", "measures_further")}
    found = [
        replace(pair, model=model, whole_golden=whole, pairing=pairing, is_noise=True, **alike)  # type: ignore[arg-type]
        for place, model, whole in served
        for pair in pairs[place]
    ]
    if not found:
        raise InputError(f"The noise run {noise.path} has none of the golden's steps and ranks. Check its path.")
    return found


def _place(part: Part, whole: bool) -> tuple[object, ...]:
    """Return the key of a part. A golden that is rebuilt from its ranks has the noise of the noisiest."""
    return (part.step,) if whole else (part.step, part.rank or 0, part.path)


def with_noise(run: Workplace, rows: pa.Table, noise: pa.Table) -> pa.Table:
    """Return the rows, each with the error, and the own error, that its tensor has in the noise run."""
    columns = {f"noise_{name}": _largest(rows, noise, name) for name in ("rel_l2", "local_rel_l2", "update_err")}
    if columns["noise_rel_l2"].null_count == len(rows):
        run.problems.append("The noise run has no values in common with the golden. Check --noise-run.")
    if unreadable := noise["status"].to_pylist().count(Status.UNREADABLE):
        run.notes.append(f"{unreadable:,} tensors of the noise run cannot be read; their noise is estimated instead.")
    return arrow.with_columns(rows, columns)


def _largest(rows: pa.Table, noise: pa.Table, name: str) -> pa.Array:
    errors: dict[tuple[object, ...], float] = {}
    for key, error in zip(_keys(noise), noise[name].to_pylist(), strict=True):
        if error is not None and error < float("inf"):
            errors[key] = max(error, errors.get(key, 0.0))
    return arrow.column([errors.get(key) for key in _keys(rows)], schema.FLOAT)


def _keys(rows: pa.Table) -> "zip[tuple[object, ...]]":
    return zip(*(rows[name].to_pylist() for name in _KEY), strict=True)
