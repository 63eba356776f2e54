"""Whatever the values, judging and its second look end in a verdict, and a far-off pair never passes."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.dumps import forward, write_msprobe, write_npy

SCALES = st.sampled_from([0, 1e-300, 1e-30, 1e-6, 1, 3, 1e5, 1e30, 3e307, -np.inf, np.nan])
SHAPES = st.sampled_from([(), (1,), (0, 3), (70,), (9, 9), (2, 3, 40)])


@settings(max_examples=25)
@given(SCALES, SCALES, SHAPES, st.sampled_from(["f2", "f4", "f8", "i8", "?", "c8"]), st.booleans(), st.booleans())
def test_any_pair_gets_a_verdict(compare, cli, ours, theirs, shape, dtype, alike, as_op):
    with np.errstate(all="ignore"), tempfile.TemporaryDirectory() as folder:
        draws = np.random.default_rng(0).uniform(1, 2, (2, *shape))
        target, golden = (np.array(values).astype(dtype) for values in (draws[1 - alike] * ours, draws[0] * theirs))
        sides = [
            write_msprobe(Path(folder, name), {"Torch.f.0.forward": forward([], values)}, mindspore=True)
            if as_op and values.size and dtype[0] == "f"
            else write_npy(Path(folder, name), {"x": values})
            for name, values in (("t", target), ("g", golden))
        ]
        result = compare(*sides)
        if np.array_equal(target, golden, equal_nan=True):
            assert result.verdict == "pass"
        elif ours != theirs:
            assert result.verdict == "fail"
            assert cli("inspect", result.first_fault.tensor).code == 0
