"""What msprobe records of calls between ranks: buffers, results that were not there yet, and batches of transfers."""

import json

import numpy as np
import pytest

from tests.diagnosis.models import write_ops
from tests.dumps import forward, normal, unpack_sample, write_pt

BATCH = "Distributed.batch_isend_irecv"


@pytest.fixture
def real(tmp_path):
    return unpack_sample("msprobe/collectives", tmp_path)


@pytest.mark.parametrize("golden", ["keywords_nan", "positions"])
def test_real_collectives_pass_whatever_their_buffers_held_and_however_they_were_called(real, compare, golden):
    result = compare(real / "keywords", real / golden)
    assert result.verdict == "pass"
    assert set(result.tensors.status) == {"identical", "skipped"}
    sums = result.tensors[result.tensors.local_rel_l2.notna() & result.tensors.communication.notna()]
    assert sorted(sums.communication) == ["all_reduce"] * 2 + ["reduce_scatter_tensor"] * 2


@pytest.mark.parametrize(
    ("rank", "api", "slot", "rows"),
    [(0, "gather", "output.1.1", 8), (1, "all_gather_into_tensor", "output.1", 16), (1, "recv", "output.1", 8)],
)
def test_what_arrives_in_a_real_buffer_is_still_compared(real, compare, rank, api, slot, rows):
    op = f"Distributed.{api}.0.forward"
    write_pt(real / f"keywords/step0/rank{rank}/dump_tensor_data/{op}.{slot}.pt", normal(rows, 8))
    fault = compare(real / "keywords", real / "positions").first_fault
    assert (fault.op, fault.rank) == (op, rank)


def batch(*transfers):
    """The record of a batch. Each transfer is its function, its peer, its group, and its tensor before and after."""

    def listed(when):
        return [[{"p2p": {"type": "p2p", "of": each[:3]}, "tensor": each[when]} for each in transfers]]

    return {"input_args": listed(3), "input_kwargs": {}, "output": listed(4)}


def write_ranks(folder, ops, ranks, **options):
    def finished(entry):
        if "p2p" in entry:
            entry |= zip(("op", "peer", "group_id"), entry.pop("p2p")["of"], strict=True)
            entry |= {"class_type": "torch.distributed.P2POp", "tag": 0}
        return entry

    pair = write_ops(folder, ops, places=[f"rank{rank}" for rank in range(ranks)], **options)
    for path in folder.glob("*/*/dump.json"):
        path.write_text(json.dumps(json.loads(path.read_text(), object_hook=finished)))
    return pair


def steps(x, count, first=0, last_factor=1):
    """Return the records of some ops, and their result."""
    records = {}
    for call in range(count):
        y = (x.astype(np.float32) * 1.1 * (last_factor if call == count - 1 else 1)).astype(x.dtype)
        records[f"Torch.mul.{first + call}.forward"], x = forward([x], y), y
    return records, x


def junk(like, is_target):
    return np.full_like(like, -3e8 if is_target else 7)


def blamed(result):
    return [(fault.rank, fault.op) for fault in result.faults.itertuples()] or result.verdict


@pytest.mark.parametrize("mode", ["tensor", "statistics"])
@pytest.mark.parametrize("is_filled", [True, False])
@pytest.mark.parametrize("faulty", [None, 0, 1, 2])
def test_a_fault_is_followed_through_batches_of_transfers(tmp_path, compare, faulty, is_filled, mode):
    """Rank 2 is the first stage. The middle one makes twice as many calls as the others."""

    def ops(dtype, is_target, place):
        x, ranks = normal(32, 64).astype(dtype), {}
        for rank in 2, 1, 0:
            buffer = junk(x, is_target)
            receive = {f"{BATCH}.0.forward": batch(("irecv", rank + 1, "a", buffer, x if is_filled else buffer))}
            records, x = steps(x, 1 + 2 * rank, last_factor=1.5 if is_target and rank == faulty else 1)
            send = {f"{BATCH}.{int(rank < 2)}.forward": batch(("isend", rank - 1, "a", x, x))}
            ranks[f"rank{rank}"] = (receive if rank < 2 else {}) | records | (send if rank else {})
        return ranks[place]

    result = compare(*write_ranks(tmp_path, ops, 3, mode=mode))
    assert blamed(result) == ("pass" if faulty is None else [(faulty, f"Torch.mul.{2 * faulty}.forward")])


@pytest.mark.parametrize("fault", [None, "op", "transfer"])
def test_two_ranks_that_swap_tensors_in_two_groups_and_in_opposite_orders(tmp_path, compare, fault):
    def ops(dtype, is_target, place):
        early, a = steps(normal(32, 64).astype(dtype), 2)
        late, b = steps(normal(32, 64, seed=1).astype(dtype), 6, 2, 1.5 if is_target and fault == "op" else 1)
        back, buffer = normal(32, 64, seed=2).astype(dtype), junk(a, is_target)
        if place == "rank1":
            last = batch(("irecv", 0, "a", buffer, back), ("isend", 0, "b", b, b))
            return early | {f"{BATCH}.0.forward": batch(("isend", 0, "a", a, a))} | late | {f"{BATCH}.1.forward": last}
        arrived = a + a if is_target and fault == "transfer" else a
        return (
            {f"{BATCH}.0.forward": batch(("irecv", 1, "b", buffer, b), ("isend", 1, "a", back, back))}
            | steps(b, 1)[0]
            | {f"{BATCH}.1.forward": batch(("irecv", 1, "a", buffer, arrived))}
        )

    right = {None: "pass", "op": [(1, "Torch.mul.7.forward")], "transfer": [(0, f"{BATCH}.1.forward")]}
    assert blamed(compare(*write_ranks(tmp_path, ops, 2))) == right[fault]


@pytest.mark.parametrize("factor", [1, 1.5])
def test_a_batch_meets_a_plain_receive_that_counts_ranks_within_its_group(tmp_path, compare, factor):
    def ops(dtype, is_target, place):
        records, x = steps(normal(32, 64).astype(dtype), 6, last_factor=factor if is_target else 1)
        group = {"type": "torch.ProcessGroup", "group_ranks": [0, 2]}
        receive = forward([None], x) | {"input_kwargs": {"group": group, "group_src": 1}}
        return {
            "rank0": {"Distributed.recv.0.forward": receive} | steps(x, 1)[0],
            "rank1": steps(normal(32, 64).astype(dtype), 1)[0],
            "rank2": records | {f"{BATCH}.0.forward": batch(("isend", 0, "of release 1", x, x))},
        }[place]

    assert blamed(compare(*write_ranks(tmp_path, ops, 3))) == ("pass" if factor == 1 else [(2, "Torch.mul.5.forward")])


@pytest.mark.parametrize(("is_async", "verdict"), [(True, "pass"), (False, "fail")])
def test_a_sum_that_was_not_there_yet_is_excused_only_in_a_call_that_did_not_wait(tmp_path, compare, is_async, verdict):
    def ops(dtype, is_target, place):
        parts = [normal(32, 64, seed=rank).astype(dtype) for rank in range(2)]
        own, total = parts[int(place[-1])], parts[0] + parts[1]
        record = forward([own], own if is_target else total) | {"input_kwargs": {"async_op": is_async}}
        return {"Distributed.all_reduce.0.forward": record} | steps(total, 12)[0]

    assert compare(*write_ranks(tmp_path, ops, 2)).verdict == verdict
