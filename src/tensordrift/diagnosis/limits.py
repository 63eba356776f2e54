"""How far off each row may be, given the error upstream of it. The tests: its size, bias, worst row and element."""

import numpy as np

from tensordrift.diagnosis import conditioning
from tensordrift.diagnosis.arrays import Flags, Numbers, looked_up
from tensordrift.diagnosis.measured import Measured

# The margins of the tests, as multiples of `rules.margins.gain`.
_ACROSS_GAP = 1.5  # for a gradient, and wherever several steps lie between two dumped tensors
_SUMMED = 2.5  # for a parameter's gradient: a sum over all tokens, in which much cancels
_STATISTICS, _BACKWARD_STATISTICS = 2, 4
_OUT_OF_SOFTMAX = 5  # the backward of attention subtracts a mean from every row
_BIAS = 0.625
_ROWS = 2
_ELEMENTS = 4

_RECURRENT = ("*lstm*", "*gru*", "*rnn*")  # one op, and many steps
TINY = 64  # elements: the error of fewer is too much a matter of chance
_TINY_WIDENING = 4
_WITHOUT_INPUTS = 0.5  # of the bound: with outputs alone, a tensor need not even come from those before it

_DOMINANT = 0.75  # the share of the squared error that makes a scale or an offset its cause
_BLIND_BIAS, _BLIND_ELEMENTS = 0.25, 0.5  # of the bound: they stand in where nothing is known upstream
_WRONG_WEIGHT = 0.4  # a scale or an offset that no drift in training gives a weight
RISE = 1.5  # times: a bias or a bad row counts only if the error of the whole has grown too


class Limits:
    """`explained`, in each method, is the largest error upstream of each row."""

    def __init__(self, run: Measured) -> None:
        rows, calls = run.rows, run.calls
        self._run, self._gain = run, run.rules.margins.gain
        self.conditioned = conditioning.passed_on(run)
        self._widening = np.where((rows.size < TINY) & ~rows.by_statistics, np.uint8(_TINY_WIDENING), np.uint8(1))
        # Nothing tells what error to expect where no real numbers come before, or the dump leaves ops out.
        left_out = rows.has("parent") & (calls.parent < 0)[calls.of_row] & rows.is_input & ~rows.is_backward
        self._is_blind = left_out | ~run.upstream.any(rows.compared & ~rows.is_discrete & ~rows.is_scalar)
        in_attention = looked_up(run.attends, looked_up(calls.parent, calls.forward, -1))[calls.of_row]
        self._out_of_softmax = in_attention & rows.is_input & rows.by_values
        self._testable = rows.by_values & ~rows.is_discrete

    def of_size(self, explained: Numbers) -> Numbers:
        """Each rule here overrules those before it."""
        run = self._run
        rows, calls, noise = run.rows, run.calls, run.noise
        limits = self._margins() * self._widening * self._expected(explained)
        no_inputs = ~calls.any(~rows.is_output)[calls.of_row] & ~rows.has("producers") & ~rows.is_backward
        np.maximum(limits, noise.bound * _WITHOUT_INPUTS, out=limits, where=no_inputs)
        np.maximum(limits, noise.bound * self._widening, out=limits, where=self._is_blind)
        of_weights = run.scales.weight_limits(noise.floor)
        np.copyto(limits, noise.bound, where=~rows.is_ordered & ~run.scales.is_weight)
        np.maximum(limits, of_weights, out=limits, where=run.scales.is_weight)
        np.copyto(limits, of_weights, where=rows.is_parameter)
        np.multiply(noise.floor, self._gain, out=limits, where=rows.is_check)
        exact = rows.is_discrete | rows.by_checksum
        limits[exact] = np.where(explained[exact] >= 1, np.inf, 0)
        return limits

    def of_noise_run(self) -> Numbers:
        """NaN where the noise was not measured."""
        run = self._run
        limit = run.rules.margins.noise_run * (run.rows["noise_rel_l2"] + run.noise.floor / 2) * self._widening
        return np.where(self._testable, limit, np.nan)

    def is_biased(self, explained: Numbers) -> Flags:
        """Noise does not line up with the golden, nor keep one sign. A wrong scale or offset does, however small."""
        run = self._run
        rows, bias = run.rows, run.off.bias()
        by_chance = self._bias_by_chance(np.maximum(explained, self.conditioned))
        limit = self._gain * _BIAS * (run.upstream(bias * run.scales.share) + by_chance + run.noise.floor / 2)
        np.maximum(limit, run.noise.bound * _BLIND_BIAS, out=limit, where=self._is_blind)
        limit[run.scales.is_weight & (rows.is_parameter | (rows.axes == 1))] = _WRONG_WEIGHT
        return self._testable & (rows.size >= TINY) & (bias**2 > _DOMINANT * run.off.total**2) & (bias > limit)

    def has_bad_rows(self, explained: Numbers) -> Flags:
        """One token or channel can be far off, and hardly move the error of the whole."""
        run, expected = self._run, self._expected(explained)
        before = np.maximum(run.upstream(run.off.worst_row), expected)
        np.maximum(run.noise.bound, run.off.mean_row, out=before, where=self._is_blind)
        testable = self._testable & ~run.scales.is_summed & ~run.scales.is_weight & ~self._out_of_softmax
        bad: Flags = testable & (run.off.worst_row > self._gain * _ROWS * before) & (run.scales.error > RISE * expected)
        return bad

    def has_bad_elements(self, explained: Numbers) -> Flags:
        """One channel of a long row, or one element, can be plainly wrong and hardly move even its row."""
        run = self._run
        rows, worst = run.rows, run.off.worst_element() * run.scales.share
        before = np.maximum(run.upstream(np.maximum(worst, run.off.worst_row)), self._expected(explained))
        np.maximum(before, run.noise.bound * _BLIND_ELEMENTS, out=before, where=self._is_blind)
        # Before any update, each element of a weight differs by rounding alone.
        limit = np.where(rows.is_parameter, self._gain * run.noise.floor, self._gain * _ELEMENTS * before)
        drifts = run.scales.is_weight & rows.is_trained
        bad: Flags = self._testable & ~run.scales.is_summed & ~drifts & ~self._out_of_softmax & (worst > limit)
        return bad

    def _expected(self, explained: Numbers) -> Numbers:
        """The error that reaches a row, and the half round-off that its op adds."""
        return np.maximum(explained, self.conditioned) + self._run.noise.floor / 2

    def _margins(self) -> Numbers:
        run, rows = self._run, self._run.rows
        many_steps = run.upstream.is_gap | rows.like("op_type", [*run.rules.ops.attending, *_RECURRENT])
        cases = [
            (self._out_of_softmax, _OUT_OF_SOFTMAX),
            (rows.by_statistics & rows.is_backward, _BACKWARD_STATISTICS),
            (rows.by_statistics, _STATISTICS),
            (run.scales.is_summed, _SUMMED),
            (rows.is_backward | many_steps, _ACROSS_GAP),
        ]
        return self._gain * np.select([where for where, _ in cases], [np.float32(times) for _, times in cases], 1)

    def _bias_by_chance(self, error: Numbers) -> Numbers:
        """Noise lines up when few elements or few rows carry it. And a large error shrinks what is left."""
        rows = self._run.rows
        independent = np.fmin(1 / rows["err_concentration"], 4 * rows.size / rows.last_axis)  # four to a row, at most
        two_deviations, shrinking = 2 / np.sqrt(independent), 4 * error
        by_chance: Numbers = error * np.minimum(two_deviations + shrinking, 2)
        return by_chance
