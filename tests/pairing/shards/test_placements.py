import random
import tracemalloc

import numpy as np
import pytest

from tensordrift.errors import InputError
from tensordrift.pairing.shards.declarations import load_shards
from tensordrift.tensors.boxes import Chunks
from tensordrift.tensors.placements import Partial, Replicate, Shard, parse_placement
from tensordrift.tensors.unsharding import held, unshard
from tests.dumps import normal, view_of
from tests.sharding import cut

SHARDS = [
    Shard(0),
    Shard(-1),
    Shard(1, groups=2),
    Shard(1, groups=3),
    Shard(1, sections=(4, 1, 1)),
    Shard(1, zigzag=True),
    Shard(1, sections=(1, 2), zigzag=True),
]


@pytest.mark.parametrize("shard", SHARDS, ids=str)
@pytest.mark.parametrize("size", [2, 4])
def test_every_box_of_the_whole_is_read_from_the_shards(shard, size):
    array = normal(5, 48, 10)  # 5 over 4 ranks is 2, 2, 1 and 0
    parts = [cut(array, [("tp", shard)], {"tp": size}, {"tp": at}) for at in range(size)]
    whole = unshard([view_of(part) for part in parts], shard)
    for box, _ in [*Chunks.of(array.shape, 70), ((slice(1, 4), slice(7, 41), slice(2, 9)), 0)]:
        np.testing.assert_array_equal(whole.read(box), array[box])
    for at, part in enumerate(parts):
        indices = [[index for run in runs for index in run] for runs in held(array.shape, [(shard, size, at)])]
        np.testing.assert_array_equal(array[np.ix_(*indices)], part)


def test_many_groups():
    array, shard = normal(3, 600), Shard(1, groups=100)
    whole = unshard([view_of(cut(array, [("tp", shard)], {"tp": 2}, {"tp": at})) for at in (0, 1)], shard)
    np.testing.assert_array_equal(whole.read((slice(1, 3), slice(17, 444))), array[1:, 17:444])


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min"])
def test_partial_terms_are_reduced(reduction):
    terms = normal(3, 4, 5)
    whole = unshard([view_of(term) for term in terms], Partial(reduction))
    np.testing.assert_allclose(whole.read_all(), getattr(terms.astype("f8"), reduction)(0))


@pytest.mark.parametrize("shard", [Shard(1, groups=2), Shard(0, groups=3), Shard(0, groups=150)], ids=str)
def test_the_whole_is_never_built(shard):
    whole = unshard([view_of(np.zeros((2100, 1000), "f4"))] * 8, shard)
    tracemalloc.start()
    for box, _ in Chunks.of(whole.shape):
        whole.read(box)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < whole.nbytes / 8


@pytest.mark.parametrize("placement", [*SHARDS, Replicate(), Partial(), Partial("mean")], ids=str)
def test_a_placement_reads_as_it_is_written(placement):
    assert parse_placement(str(placement)) == placement


def test_pytorchs_spelling_is_read_too():
    assert parse_placement("Shard(0, groups=2)") == Shard(0, 2)
    assert parse_placement("Partial()") == Partial()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of 'key: value'"),
        ("tensors: {a: shard 0}", "mesh: Field required"),
        ("mesh: {tp: 2}\ntensor: {}", "Did you mean 'tensors'"),
        ("mesh: {tp: 0}", "sizes go from 1"),
        ("mesh: {dp: -1, tp: -1}", "One may be -1"),
        ("mesh: {tp: 2}\ntensors: {a: sharded}", "'a': 'sharded' is not a placement"),
        ("mesh: {tp: 2}\ntensors: {a: {dp: partial}}", "'dp' is not an axis"),
        ("mesh: {dp: 2, tp: 2}\ntensors: {a: partial}", "placements by mesh axis"),
        ("mesh: {mp: 2}\npreset: megatron", "an axis called tp"),
        ("mesh: {tp: 2}\ntensors:\n  *.weight: shard 0", "in quotes"),
    ],
)
def test_a_bad_file_says_what_to_change(tmp_path, text, message):
    (tmp_path / "shards.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_shards(str(tmp_path / "shards.yaml"))


def test_a_damaged_file_is_read_or_refused(tmp_path):
    text = 'mesh: {dp: 2, tp: -1}\ntensors:\n  "*.w": {tp: shard 0 sections 4 1 1, dp: partial mean}\n  x: auto\n'
    chance, read = random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(len(text))
        (tmp_path / "s.yaml").write_text(
            text[:at] + chance.choice(["", "0", "-", "[", ": ", " ", "~"]) + text[at + 1 :]
        )
        try:
            read += bool(load_shards(str(tmp_path / "s.yaml")).mesh)
        except InputError as error:
            assert "s.yaml" in str(error)  # noqa: PT017
    assert 0 < read < 150
