"""What recomputing tells: each op's own error, against the rounding that it is held to. See docs/recompute.md."""

from typing import NamedTuple

import numpy as np

from tensordrift.diagnosis.arrays import Flags, Indices, Numbers, constant, fingerprints, looked_up
from tensordrift.diagnosis.graph.calls import Calls
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.table import Table
from tensordrift.ops import lookup
from tensordrift.settings import Rules
from tensordrift.tensors import dtypes
from tensordrift.vocabulary import Basis, Kind, Phase, Role

SLICE = 3  # times the limit, for one token or one channel

_USUAL_GAIN = 4  # a larger `margins.gain` says that the device is noisy, and widens the limit of an own error too
# An op may compute rightly on shards, or on a mapped layout, and still pair the wrong channels. It is then far off.
_WHOLLY = 0.25
_HEALTHY = 1.5  # the ratio of a plain implementation
_ONCE = 1.05  # and of one that rounds only its result
_LARGE = 256  # elements, from which that is no chance
_FEWEST_PEERS = 2
_TF32 = dtypes.round_off("float16")
_WIDE = 1e-5
_TRUNCATION = 1.44  # round-offs: the share by which truncating both factors shrinks a product
_TRUNCATED = "truncated tfloat32"  # in `local_precision`
_MANY = 0.25  # of the products: if so many need truncation, the device truncates
_LEAST_TF32 = 0.25  # of its rounding: products that are closer than this have some other error
_SHOWS = 2, 8  # an own error over this many times the difference from the golden is none; in a sharded run
_REMEDY = "so that was taken for their working precision. Set rules.precision to float32 to hold the run to its dtypes."


class Shared(NamedTuple):
    """A rounding of their operands that most products, or most convolutions, have in common."""

    precision: str
    truncates: bool
    of_convolutions: bool  # alone, as is PyTorch's default for TF32

    @property
    def note(self) -> str:
        whom, how = "convolutions" if self.of_convolutions else "products", "truncate" if self.truncates else "round"
        return f"Most {whom} are as far off as if they {how} their operands to {self.precision}, {_REMEDY}"


class Recomputed(Table):
    """The rows that were recomputed. Arrays with an item for each; `where` has their places among all rows."""

    def __init__(self, rows: Rows, rules: Rules) -> None:
        self.where: Indices = np.flatnonzero(rows.has("local_rel_l2"))
        super().__init__(rows.arrow.filter(rows.has("local_rel_l2")) if len(self.where) else rows.arrow[:0])
        self.error = self["local_rel_l2"]
        self.is_convolution = self.mapped("formula", lambda name: lookup.family_of(name) == "convolution", bool)
        self.is_product = self.is_convolution | self.mapped("formula", lambda n: lookup.family_of(n) == "product", bool)
        self.may_be_coarser = ~self.has("local_kind") | self.among("local_kind", Kind.PRECISION)
        self.shared = None if rules.precision else self._shared(~rows.is_backward[self.where])

    def rounding_in(self, round_off: Numbers | float, truncates: bool = False) -> Numbers:
        """Return the rounding of each op if all its operands and steps had this round-off; 0 where it is not known."""
        return np.nan_to_num(round_off * np.hypot(self["local_gain"], _TRUNCATION * truncates))

    def _shared(self, is_forward: Flags) -> Shared | None:
        names, words = self.codes("formula")
        needs = (self.error > _HEALTHY * self["local_rounding"]) & self.may_be_coarser
        # A device's TF32 cannot be carried out to the bit, so it is also known by its size. The others must be proved.
        like_tf32 = needs & ~self.has("local_kind") & (self.error > _LEAST_TF32 * self.rounding_in(_TF32))
        ways = {name: self.among("local_precision", name) for name in self.words("local_precision", needs) if name}
        rounds = like_tf32 & (self.error <= _HEALTHY * self.rounding_in(_TF32))
        rounds |= self.among("local_precision", "tfloat32", "float16")
        truncates = (like_tf32 & (self.error <= _HEALTHY * self.rounding_in(_TF32, True))) | ways.get(_TRUNCATED, False)
        ways |= {"tfloat32": rounds | truncates, "float16": rounds & False, _TRUNCATED: rounds & False}
        found = None
        for of_convolutions in True, False:
            voters = self.is_product & is_forward & (self.is_convolution == of_convolutions)
            for way, fits in sorted(ways.items()):
                counts, votes = (np.bincount(names[each], minlength=len(words)) for each in (voters, voters & fits))
                # A model's only product may be at fault, unless its convolutions round alike.
                fewest = 1 if of_convolutions or (found and found.precision == way) else 2
                if ((2 * votes > counts) & (votes >= fewest)).any():
                    cut = np.count_nonzero(voters & fits & truncates & ~rounds)
                    found = Shared(way, bool(cut > _MANY * votes.sum()), of_convolutions)
        return found


class OwnErrors:
    """Arrays with an item a row. A ratio is NaN where the op was not recomputed, or its formula is in doubt."""

    def __init__(self, rows: Rows, calls: Calls, own: Recomputed, rules: Rules, working: float) -> None:
        """`working` is the round-off that any op of the run may have, or 0."""
        self.limit = rules.margins.local * max(rules.margins.gain / _USUAL_GAIN, 1)
        self.ratio = self.worst = constant(np.nan, len(rows))
        self.is_cleared, self.is_product = np.zeros((2, len(rows)), bool)
        self.is_rounded_buffer = _rounded_frequencies(rows, calls)
        if not len(own):
            return
        where, limit = own.where, self.limit
        of_op = calls.largest(rows.mapped("dtype", dtypes.round_off, np.float32), rows.is_input | rows.is_output)
        coarsest = np.maximum(of_op, looked_up(of_op, calls.forward))[calls.of_row[where]]
        kinds = [own.codes(name)[0] for name in ("op_type", "formula", "phase", "role", "dtype")]
        peers = np.unique(fingerprints([*kinds, rows.axes[where] == 1, np.frexp(coarsest)[1]]), return_inverse=True)[1]
        rounding = _rounding(own, rules, np.maximum(coarsest, working), peers, rows.size[where] >= _LARGE)
        ratio = np.where(own.error > 0, own.error / rounding, 0)
        slices = np.maximum(own["local_token"], own["local_channel"])
        slices = np.where(
            rounding > own["local_rounding"], own["local_coarse_slice"] * own["local_gain"] / rounding, slices
        )
        worst = np.fmax(ratio, slices / SLICE)
        # An op that is noisier than its rounding in a noise run too is held to that noise.
        noise = own["noise_local_rel_l2"] / rounding
        worst /= np.where(noise > limit, noise * rules.margins.noise_run / limit, 1)

        # An op whose result agrees with the golden's did not compute it from the operands that were dumped.
        shows = np.where(own.has("rank"), *_SHOWS)
        doubted = own["rel_l2"] * shows < own.error
        # A guess counts against an op only if most others of its class bear it out.
        doubted |= own.among("local_basis", Basis.SHAPES) & ~_most(peers, worst <= limit)
        self.ratio, self.worst = np.full((2, len(rows)), np.nan, np.float32)
        kept = ~(doubted & (worst > limit))
        self.ratio[where[kept]], self.worst[where[kept]] = ratio[kept], worst[kept]
        self.is_product[where[kept]] = own.is_product[kept]
        may_be_zero = rows.is_backward[where] & own.has("rank") & own.equal("name", "golden_name")  # but for rounding
        is_far_off = (own["rel_l2"] > _WHOLLY) & ~may_be_zero
        self.is_cleared[where] = (worst <= limit) & own.among("local_basis", Basis.GOLDEN) & ~is_far_off
        self.is_cleared &= ~_has_unseen_operand(rows, calls, self.is_rounded_buffer)[calls.of_row]


def _rounding(own: Recomputed, rules: Rules, coarsest: Numbers, peers: Indices, is_large: Flags) -> Numbers:
    """Return the relative rounding that each op is held to: as fine as its peers show, or else as coarse as the run.

    `coarsest` is the round-off of the op's coarsest tensor, or of the run's working precision.
    """
    is_coarser = coarsest > np.maximum(own.mapped("dtype", dtypes.round_off), dtypes.round_off("float32"))
    coarse = np.where(is_coarser, own.rounding_in(coarsest), 0)
    shared = Shared(rules.precision, True, False) if rules.precision == "tfloat32" else own.shared
    if shared:
        multiplies = own.is_product | own.mapped("formula", lambda name: lookup.family_of(name) == "attention", bool)
        covered = own.is_convolution if shared.of_convolutions else multiplies
        by_size = own.rounding_in(
            _TF32 if shared.precision == "tfloat32" else dtypes.round_off(shared.precision), shared.truncates
        )
        proved = own.among("local_precision", shared.precision) & (by_size == 0)  # integers have no round-off
        coarse = np.maximum(coarse, np.where(covered, np.where(proved, own.error, by_size), 0))
    once, plain = own["local_once"], own["local_rounding"]
    # How a product's sum is cut depends on its shapes, so its peers say little of it.
    adds_taps = own.is_convolution & own.among("phase", Phase.BACKWARD) & own.among("role", Role.OUTPUT)
    rounds_once = (
        _most(peers, (own.error <= _ONCE * once) & is_large, 1)
        & is_large
        & (~own.is_product | (adds_taps & (coarse == 0)))
    )
    rounds_once &= once > _WIDE  # float32 has a floor in the place of one rounding
    keeps_dtype = (_most(peers, own.error <= _HEALTHY * plain) & ~own.is_product) | ~own.may_be_coarser
    return np.select([rounds_once, keeps_dtype], [once, plain], np.maximum(plain, coarse))


def _most(peers: Indices, holds: Flags, fewest: int = _FEWEST_PEERS) -> Flags:
    """Return whether something holds for most of the other rows in each row's group, of which there are so many."""
    others = np.bincount(peers)[peers] - 1
    most: Flags = (2 * (np.bincount(peers, holds)[peers] - holds) > others) & (others >= fewest)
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


def _rounded_frequencies(rows: Rows, calls: Calls) -> Flags:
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
