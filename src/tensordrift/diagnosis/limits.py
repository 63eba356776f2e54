"""How far off each row may be, given the error upstream of it. Three tests: its size, its bias, and its worst row."""

import numpy as np

from tensordrift.diagnosis import conditioning
from tensordrift.diagnosis.calls import looked_up
from tensordrift.diagnosis.measured import Measured
from tensordrift.diagnosis.rows import Flags, Numbers

# Each test's margin, as a multiple of `rules.margins.gain`.
_ACROSS_GAP = 1.5  # for a gradient, and wherever several steps lie between two dumped tensors
_SUMMED = 2.5  # for a parameter's gradient: a sum over all tokens, in which much cancels
_OUT_OF_SOFTMAX = 5
_STATISTICS, _BACKWARD_STATISTICS = 2, 4
_BIAS = 0.625
_ROWS = 2

_RECURRENT = ("*lstm*", "*gru*", "*rnn*")
_TINY_WIDENING = 4
TINY = 64  # elements: the error of fewer is too much a matter of chance
_WRONG_WEIGHT = 0.4  # a scale or an offset that no drift in training gives a weight
_DOMINANT = 0.75  # the share of the squared error that makes a scale or an offset its cause


class Limits:
    """`explained`, in each method, is the largest error upstream of each row."""

    def __init__(self, run: Measured) -> None:
        rows, calls = run.rows, run.calls
        self._run, self._margins = run, run.rules.margins
        self.conditioned = conditioning.passed_on(run)
        self._widening = np.where((rows.size < TINY) & ~rows.by_statistics, _TINY_WIDENING, 1.0)
        # Nothing tells what error to expect where no real numbers come before, or the dump leaves ops out.
        left_out = rows.has("parent") & (calls.parent < 0)[calls.of_row] & rows.is_input & ~rows.is_backward
        self._is_blind = left_out | ~run.upstream.any(rows.compared & ~rows.is_discrete & ~rows.is_scalar)
        # The backward of attention subtracts a mean from every row.
        in_attention = looked_up(run.attends, looked_up(calls.parent, calls.forward, -1))[calls.of_row]
        self._out_of_softmax = in_attention & rows.is_input & rows.by_values
        self._testable = rows.by_values & ~rows.is_discrete

    def of_size(self, explained: Numbers) -> Numbers:
        run, margins = self._run, self._margins
        rows, calls, noise = run.rows, run.calls, run.noise
        many_steps = run.upstream.is_gap | rows.like("op_type", [*run.rules.ops.attending, *_RECURRENT])
        margin = margins.gain * np.select(
            [self._out_of_softmax, rows.by_statistics, run.scales.is_summed, rows.is_backward | many_steps],
            [_OUT_OF_SOFTMAX, np.where(rows.is_backward, _BACKWARD_STATISTICS, _STATISTICS), _SUMMED, _ACROSS_GAP],
            1,
        )
        by_gain = margin * self._widening * (np.maximum(explained, self.conditioned) + noise.floor / 2)
        # With outputs alone, a tensor need not even come from those before it.
        no_inputs = ~calls.any(~rows.is_output)[calls.of_row] & ~rows.has("producers") & ~rows.is_backward
        by_gain = np.maximum(by_gain, noise.bound * np.select([self._is_blind, no_inputs], [self._widening, 0.5]))
        of_weights = run.scales.weight_limit(noise.floor)
        cases = [
            (rows.is_discrete | rows.by_checksum, np.where(explained >= 1, np.inf, 0)),
            (rows.is_check, margins.gain * noise.floor),
            (rows.is_parameter, of_weights),
            (run.scales.is_weight, np.maximum(of_weights, by_gain)),
            (~rows.is_ordered, noise.bound),
        ]
        limits: Numbers = np.select([where for where, _ in cases], [limit for _, limit in cases], by_gain)
        return limits

    def of_noise_run(self) -> Numbers:
        """NaN where the noise was not measured."""
        run = self._run
        limit = self._margins.noise_run * self._widening * (run.rows["noise_rel_l2"] + run.noise.floor / 2)
        return np.where(run.rows.by_values & ~run.rows.is_discrete, limit, np.nan)

    def is_biased(self, explained: Numbers) -> Flags:
        """Noise does not line up with the golden, nor keep one sign. A wrong scale or offset does, however small."""
        run = self._run
        rows, off = run.rows, run.off
        bias = np.maximum(np.abs(off.scaled), np.abs(off.shifted))
        # By chance it can, when few elements or few rows carry it; and a large error shrinks what is left.
        freedom = np.fmin(1 / rows["err_concentration"], 4 * rows.size / rows.last_axis)
        explained = np.maximum(explained, self.conditioned)
        by_chance = explained * np.minimum(2 / np.sqrt(freedom) + 4 * explained, 2)
        limit = self._margins.gain * _BIAS * (run.upstream(bias * run.scales.share) + by_chance + run.noise.floor / 2)
        limit = np.maximum(limit, np.where(self._is_blind, run.noise.bound / 4, 0))
        limit = np.where(run.scales.is_weight & (rows.is_parameter | (rows.axes == 1)), _WRONG_WEIGHT, limit)
        return self._testable & (rows.size >= TINY) & (bias**2 > _DOMINANT * off.total**2) & (bias > limit)

    def has_bad_rows(self, explained: Numbers) -> Flags:
        """One token or channel can be far off, and hardly move the error of the whole."""
        run = self._run
        explained = np.maximum(explained, self.conditioned) + run.noise.floor / 2
        before = np.maximum(run.upstream(run.off.worst_row), explained)
        limit = (
            self._margins.gain * _ROWS * np.where(self._is_blind, np.maximum(run.noise.bound, run.off.mean_row), before)
        )
        testable = self._testable & ~run.scales.is_summed & ~run.scales.is_weight & ~self._out_of_softmax
        bad: Flags = testable & (run.off.worst_row > limit) & (run.scales.error > 1.5 * explained)
        return bad
