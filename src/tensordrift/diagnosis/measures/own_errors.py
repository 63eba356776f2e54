"""Each op's own error, against the rounding that it is held to. docs/recompute.md gives the reasons."""

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, constant, fingerprints, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.measures.recomputed import Recomputed, Shared
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.whole import AT_ONCE, Whole
from tensordrift.recomputing.precision import TFLOAT32
from tensordrift.recomputing.tally import PLAIN, SLICE
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Basis

_USUAL_GAIN = 4  # a larger `margins.gain` says that the device is noisy, and widens the limit of an own error too
_ONCE = 1.05  # the ratio of an op that rounds only its result
_LARGE = 256  # elements, from which such a ratio is no chance
_FEWEST_PEERS = 2
_SHOWS = 2, 8  # an own error over this many times the difference from the golden is none; in a sharded run
_FAR_OFF = 0.25  # as an op is that computes rightly on a shard, or on a mapped layout, and pairs the wrong channels


class OwnErrors:
    """Arrays with an item a row. A ratio is NaN where the op was not recomputed, or its formula is in doubt."""

    def __init__(
        self, rows: Rows, calls: Calls, own: Recomputed, rules: Rules, working: float, whole: Whole = AT_ONCE
    ) -> None:
        """`working` is the round-off that any op of the run may have, or 0."""
        self.limit = rules.margins.local * max(rules.margins.gain / _USUAL_GAIN, 1)
        self.ratio = self.worst = constant(np.nan, len(rows))  # `worst` also counts its tokens and channels
        self.is_cleared, self.is_product = np.zeros((2, len(rows)), bool)
        self.is_rounded_buffer = _rounded_frequencies(rows)
        if not len(own):
            return
        where, coarsest = own.where, _coarsest(rows, calls)[own.where]
        kinds = [own.hashes(name) for name in ("op_type", "formula", "phase", "role", "dtype")]
        peers = _Peers(fingerprints([*kinds, rows.axes[where] == 1, np.frexp(coarsest)[1]]), whole)
        rounding = _rounding(rows, own, rules, np.maximum(coarsest, working), peers)
        ratio = np.where(own.error > 0, own.error / rounding, 0)
        # A gradient that was added up over passes has the rounding of each, which may be far larger in one channel.
        is_added = own.has("by_samples") & rows.is_gradient[where] & (coarsest > dtypes.round_off("float32"))
        worst = np.fmax(ratio, np.where(is_added, 0, _worst_slice(own, rounding) / SLICE))
        # An own error within the margin of the noise run's is not new.
        worst /= np.fmax(own["noise_local_rel_l2"] / rounding * rules.margins.noise_run / self.limit, 1)

        within = worst <= self.limit
        counts = within | ~_is_doubted(own, peers, within)
        self.ratio, self.worst = np.full((2, len(rows)), np.nan, np.float32)
        self.ratio[where[counts]], self.worst[where[counts]] = ratio[counts], worst[counts]
        self.is_product[where] = own.is_product & counts
        # A gradient may be nothing but rounding, and so far off, with no shard or mapping to blame.
        is_plain_gradient = rows.is_backward[where] & own.has("rank") & own.equal("name", "golden_name")
        is_near = is_plain_gradient | (own["rel_l2"] <= _FAR_OFF)
        self.is_cleared[where] = within & own.among("local_basis", Basis.GOLDEN) & is_near
        self.is_cleared &= ~_has_unseen_operand(rows, calls, self.is_rounded_buffer)[calls.of_row]


def _coarsest(rows: Rows, calls: Calls) -> Numbers:
    """Return, for each row, the round-off of the coarsest activation of its op, forward or backward."""
    of_op = calls.largest(rows.mapped("dtype", dtypes.round_off, np.float32), rows.is_input | rows.is_output)
    coarsest: Numbers = np.maximum(of_op, looked_up(of_op, calls.forward))[calls.of_row]
    return coarsest


def _rounding(rows: Rows, own: Recomputed, rules: Rules, coarsest: Numbers, peers: "_Peers") -> Numbers:
    """Return the relative rounding that each op is held to: as fine as its peers show, or else as coarse as the run."""
    once, plain, wide = own["local_once"], own["local_rounding"], dtypes.round_off("float32")
    of_dtype = own.mapped("dtype", dtypes.round_off)
    coarse = np.where(coarsest > np.maximum(of_dtype, wide), own.rounding_in(coarsest), 0)
    if shared := Shared(TFLOAT32, True, False) if rules.precision == TFLOAT32 else own.shared:
        coarse = np.maximum(coarse, own.rounding_under(shared))

    # A product's kernel depends on its shapes, so its peers tell nothing of it.
    can_tell = ~own.is_product & (rows.size[own.where] >= _LARGE) & (of_dtype > wide)
    rounds_once = can_tell & peers.most("round once", can_tell & (own.error <= _ONCE * once), fewest=1)
    keeps_dtype = ~own.may_be_coarser | (~own.is_product & peers.most("keep their dtype", own.error <= PLAIN * plain))
    return np.select([rounds_once, keeps_dtype], [once, plain], np.maximum(plain, coarse))


def _worst_slice(own: Recomputed, rounding: Numbers) -> Numbers:
    """Return the ratio of each op's worst token or channel."""
    in_coarser = own["local_coarse_slice"] * own["local_gain"] / rounding
    return np.where(rounding > own["local_rounding"], in_coarser, np.maximum(own["local_token"], own["local_channel"]))


def _is_doubted(own: Recomputed, peers: "_Peers", within: Flags) -> Flags:
    """Return the rows whose error may be that of the formula, and not of the op."""
    # An op whose result agrees with the golden's did not compute it from the operands that were dumped.
    agrees: Flags = own["rel_l2"] * np.where(own.has("rank"), *_SHOWS) < own.error
    # A guess counts against an op only if most others of its class bear it out.
    return agrees | (own.among("local_basis", Basis.SHAPES) & ~peers.most("fit their formula", within))


class _Peers:
    """The recomputed rows in groups, over the whole run: of one type of op, formula, phase, role and precision."""

    def __init__(self, keys: Indices, whole: Whole) -> None:
        (self._keys, self._group), self._whole = np.unique(keys, return_inverse=True), whole

    def most(self, what: str, holds: Flags, fewest: int = _FEWEST_PEERS) -> Flags:
        """Return whether something holds for most of the other rows in each row's group, of which there are so many."""
        counts = np.stack([np.bincount(self._group), np.bincount(self._group, holds)], 1, dtype=float)
        rows, holding = self._whole.sums(f"peers that {what}", self._keys, counts)[self._group].T
        most: Flags = (2 * (holding - holds) > rows - 1) & (rows - 1 >= fewest)
        return most


def _has_unseen_operand(rows: Rows, calls: Calls, rounded: Flags) -> Flags:
    """Return the ops that were given something which may differ, and that only their results could show."""
    is_tensor = rows.has("shape") | rows.has("golden_shape")
    other_value = rows.is_scalar & ~rows.equal("target_value", "golden_value")
    unseen = rows.is_alone | other_value | (is_tensor & ~rows.by_values) | rounded
    unseen |= rows.holds_mask & (rows["golden_max"] != 0)  # scores, whose error the mask beside them swamps
    found = calls.any(unseen & ~rows.is_output & ~rows.is_cross_check)
    found |= looked_up(found, calls.forward)
    return found


def _rounded_frequencies(rows: Rows) -> Flags:
    """Return the rotary frequencies that were rounded to 16 bits. Their error grows with the position."""
    found: Flags = rows.is_parameter & (rows.axes == 1)
    if not found.any():
        return found
    own = rows.only(np.flatnonzero(found), "name", "dtype", "golden_name", "rel_l2")
    is_narrow = own.among("dtype", "bfloat16", "float16") & ~own.has("golden_name")
    is_rounded = (own["rel_l2"] > dtypes.round_off("float16") / 100) & (own["rel_l2"] < dtypes.round_off("bfloat16"))
    is_named = own.mapped("name", lambda name: name.endswith("inv_freq"), bool) | rows.is_a("rotary")[found]
    found[found] = is_named & (is_narrow | is_rounded)
    return found
