"""Jobs for the table `tokens`: logits and log-probabilities, a token at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tensordrift.formats.records import Tensor
from tensordrift.metrics import distributions
from tensordrift.pairing.logits import LOG_PROBABILITIES, Recogniser
from tensordrift.pairing.samples.pairing import SamplePairs
from tensordrift.pairing.traces import OpPair, Paired
from tensordrift.tensors.transforms import reshape
from tensordrift.tensors.views import Array, View
from tensordrift.vocabulary import Role

_IDS = re.compile(r"(^|[./])(input_ids|ids|idx|tokens|input\.0)$")
_CHOSEN = re.compile(r"(?i)(ids|tokens|responses?|labels)$")
_MASK = re.compile(r"(?i)(^|[./]|(attention|attn|response|completion|loss|action|label)s?_)mask$")  # 0 for a pad


class TokensJob(NamedTuple):
    row: int
    target: View
    golden: View
    may_be_chosen: bool  # it is named as log-probabilities, and may hold only those of the tokens that were chosen
    places: tuple[Array, Array, Array] | None  # from pairing by samples: each row's sequence, position and next token
    beside: Sequence[tuple[str, View]]  # or else the ids and masks that were dumped with it

    @property
    def bytes(self) -> int:
        return self.target.nbytes + self.golden.nbytes

    def measure(self) -> dict[str, Any]:
        shape = self.target.shape
        is_chosen = self.may_be_chosen and not distributions.is_over_words(self.golden)
        if not is_chosen and shape[-1] < 2:
            return {}
        sequence, position, token, is_real = self._tokens(shape if is_chosen else shape[:-1], is_chosen)
        views = self.target, self.golden
        found = distributions.of_chosen(*views) if is_chosen else distributions.of_logits(*views, token)
        found = distributions.ByToken(*(column[is_real] for column in found))
        with np.errstate(all="ignore"):
            has_top, gap = found.golden_top >= 0, found.target_logprob - found.golden_logprob
        columns = {
            "sequence": sequence[is_real],
            "position": position[is_real],
            "token": token[is_real],
            **found._asdict(),
        }
        table = {name: _column(values) for name, values in (columns | {"logprob_gap": gap}).items()}
        table["top_agrees"] = pa.array(found.target_top == found.golden_top, mask=~has_top)
        means = distributions.summed_up(found, (sequence[is_real], position[is_real]))
        return {**means, **({} if is_chosen else distributions.of_centred(*views)), "tokens": table}

    def _tokens(self, lead: tuple[int, ...], is_chosen: bool) -> tuple[Array, Array, Array, Array]:
        count = math.prod(lead)
        if self.places and len(self.places[0]) == count:
            return *self.places, np.ones(count, bool)
        columns = lead[-1] if lead else 1
        sequence, position = np.divmod(np.arange(count), columns)
        token, is_real = np.full(count, -1), np.ones(count, bool)
        for name, view in (each for each in reversed(self.beside) if each[1].shape == lead):
            values = view.read_all().ravel()
            if _MASK.search(name):
                is_real = values > 0 if (values > 0).any() else is_real
            elif is_chosen or _IDS.search(name):
                token = (
                    values.astype(np.int64) if is_chosen else np.where(position < columns - 1, np.roll(values, -1), -1)
                )
        if not is_chosen:
            token = np.where(np.roll(is_real, -1), token, -1)
        return sequence, position, token.astype(np.int64), is_real


def token_jobs(paired: Paired, logits: Recogniser) -> Iterator[TokensJob]:
    found = logits.among(paired.ops)
    ops = [op for op in paired.ops for _ in op.tensors] if found else []
    loose = [op for op in paired.ops if op.target and not op.target.parent and len(op.tensors) == 1] if found else []
    for row, ours, theirs in found:
        assert ours.view
        assert theirs.view
        places, beside = None, list(_beside([ops[row]] if len(ops[row].tensors) > 1 else loose))
        if isinstance(paired, SamplePairs) and paired.tokens and (rows := paired.rows.get(ours.name)) is not None:
            places, beside = (
                (paired.tokens.sequence[rows], paired.tokens.position[rows], paired.tokens.following[rows]),
                [],
            )
        may_be_chosen = any(LOG_PROBABILITIES.search(each.name.rpartition("/")[2]) for each in (ours, theirs))
        yield TokensJob(row, ours.view, reshape(theirs.view, ours.view.shape), may_be_chosen, places, beside)


def _beside(pairs: Sequence[OpPair]) -> Iterator[tuple[str, View]]:
    tensors: Iterator[Tensor | None] = (ours or theirs for pair in pairs for ours, theirs in pair.tensors)
    for tensor in tensors:
        if tensor and tensor.view and tensor.role is not Role.PARAMETER and "complex" not in tensor.view.dtype:
            is_ids = "int" in tensor.view.dtype and (_IDS.search(tensor.name) or _CHOSEN.search(tensor.name))
            yield from [(tensor.name, tensor.view)] if is_ids or _MASK.search(tensor.name) else []


def _column(values: Array) -> pa.Array:
    if values.dtype.kind == "i":
        return pa.array(values.astype(np.int64), mask=values < 0)
    return pa.array(values.astype(np.float64), mask=np.isnan(values))
