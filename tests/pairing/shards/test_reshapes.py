import json
import math
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensordrift.pairing.shards.dim_trans import Flatten, InputDim, Singleton, Split, dim_trans, propagate, settled
from tensordrift.pairing.shards.reshapes import carry, exactly
from tensordrift.tensors.placements import Partial, Shard
from tests.sharding import cut


@pytest.fixture(scope="module")
def questions(cases):
    return [json.loads(line) for line in (cases / "sharding" / "reshape.jsonl").read_text().splitlines()]


def frozen(mapping):
    return tuple(map(tuple, mapping))


def layout_of(mapping):
    return [(str(axis), Shard(dim)) for dim, axes in enumerate(mapping) for axis in axes]


def mapping_of(layout, dims):
    return [[int(axis) for axis, shard in layout if shard.dim == dim] for dim in range(dims)]


def pieces(shape, layout, sizes):
    """The oracle: the numbers of the elements that each rank holds, in order."""
    numbered = np.arange(math.prod(shape)).reshape(shape)
    places = (dict(zip(sizes, place, strict=True)) for place in product(*map(range, sizes.values())))
    return [cut(numbered, layout, sizes, place).ravel().tolist() for place in places]


def test_expressions():
    assert dim_trans((2, 8, 24), [0, 0, 4, 6]) == [
        InputDim(0),
        InputDim(1),
        *(Split(InputDim(2), (4, 6), factor) for factor in (0, 1)),
    ]
    assert dim_trans((2, 8, 24), [-1, 1, 24]) == [Flatten((0, 1)), Singleton(), InputDim(2)]
    assert dim_trans((6, 1, 4), [4, 1, 6]) == [
        Split(Flatten((0, 2)), (4, 6), 0),
        Singleton(),
        Split(Flatten((0, 2)), (4, 6), 1),
    ]


@pytest.mark.parametrize("target", [[-1, -1], [6, 4, 0], [5, 5], [-1, 5]])
def test_an_impossible_target_is_refused(target):
    with pytest.raises(ValueError, match=r"fill|past the end"):
        settled((6, 4), target)


def test_paddles_answers(questions):
    assert len(questions) == 320
    for q in questions:
        answer = propagate(
            tuple(q["shape"]), q["target_shape"], frozen(q["dims_mapping"]), q["mesh"], co_shard=q["variant"] != "plain"
        )
        assert answer == (frozen(q["paddle_input"]), frozen(q["paddle_output"])), q["id"]


def test_what_is_carried_is_true_to_the_data_even_where_paddle_is_not(questions):
    for q in questions:
        sizes = {str(axis): size for axis, size in enumerate(q["mesh"])}
        source, target, layout = tuple(q["shape"]), tuple(q["out_shape"]), layout_of(q["dims_mapping"])
        carried = carry(tuple(layout), source, target, sizes)
        if carried is not None:
            assert pieces(source, layout, sizes) == pieces(target, carried, sizes), q["id"]
        if q["even"]:
            plain = carried is not None and all(shard.is_plain for _, shard in carried)
            assert ([mapping_of(carried, len(target))] if plain else []) == q["exact_outputs"], q["id"]


def test_heads_folded_behind_the_batch_become_strided_and_back():
    sizes, heads = {"dp": 2, "tp": 2}, (("tp", Shard(1)), ("dp", Partial()))
    folded = carry(heads, (3, 4, 5), (12, 5), sizes)
    assert folded == (("tp", Shard(0, groups=3)), ("dp", Partial()))
    assert carry(folded, (12, 5), (3, 4, 5), sizes) == heads


@st.composite
def reshapes(draw):
    factors = draw(st.lists(st.sampled_from([1, 2, 2, 2, 3, 4]), min_size=2, max_size=6))

    def shape():
        dims = draw(st.lists(st.integers(0, 2), min_size=len(factors), max_size=len(factors)))
        return tuple(math.prod(f for f, at in zip(factors, dims, strict=True) if at == dim) for dim in sorted({*dims}))

    source, target, layout, sizes = shape(), shape(), [], {}
    lengths = list(source)
    for axis in "ab":
        cuts = [(d, g, p) for d, n in enumerate(lengths) for g in (1, 1, 2, 3) for p in (2, 3) if n % (g * p) == 0]
        if cuts:
            dim, groups, sizes[axis] = draw(st.sampled_from(cuts))
            layout.append((axis, Shard(dim, groups)))
            lengths[dim] //= sizes[axis]
    return source, target, layout, sizes


@settings(max_examples=400)
@given(reshapes())
def test_the_exact_rule_against_brute_force(question):
    source, target, layout, sizes = question
    before, found = pieces(source, layout, sizes), exactly(layout, source, target, sizes)
    if found is not None:
        assert pieces(target, found, sizes) == before
    elif all(shard.is_plain for _, shard in layout):
        for order, dims in product([list(sizes), list(sizes)[::-1]], product(range(len(target)), repeat=len(sizes))):
            assert pieces(target, list(zip(order, map(Shard, dims), strict=True)), sizes) != before
