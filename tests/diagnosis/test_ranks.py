import numpy as np
import pytest

from tests.diagnosis.models import write_ops
from tests.dumps import forward, normal

RANKS = ["rank0", "rank1", "rank2", "rank3"]


def group(ranks):
    return {"type": "torch.ProcessGroup", "group_ranks": ranks}


@pytest.mark.parametrize("faulty", [None, 0, 3])
def test_a_collective_leads_to_the_rank_where_it_began(tmp_path, compare, faulty):
    """Two groups of two: only the faulty rank's partner inherits."""

    def ops(dtype, is_target, place):
        rank = int(place[-1])
        members = [rank // 2 * 2, rank // 2 * 2 + 1]
        parts = {r: (normal(32, 64, seed=r) * (3 if is_target and r == faulty else 2)).astype(dtype) for r in members}
        return {
            "Torch.mul.0.forward": forward([normal(32, 64, seed=rank).astype(dtype)], parts[rank]),
            "Distributed.all_reduce.0.forward": forward([parts[rank], group(members)], sum(parts.values())),
        }

    result = compare(*write_ops(tmp_path, ops, places=RANKS))
    assert [(fault.rank, fault.op) for fault in result.faults.itertuples()] == [(faulty, "Torch.mul.0.forward")] * (
        faulty is not None
    )
    reduced = result.tensors[result.tensors.name == "Distributed.all_reduce.0.forward.output.0"]
    assert list(reduced.status) == [
        "inherited" if faulty is not None and r // 2 == faulty // 2 else "ok" for r in range(4)
    ]


def test_a_collective_can_itself_be_the_fault(tmp_path, compare):
    def ops(dtype, is_target, place):
        parts = [normal(32, 64, seed=rank).astype(dtype) for rank in range(4)]
        reduced = (sum(part.astype(np.float32) for part in parts) / (1 if is_target else 4)).astype(dtype)
        return {"Distributed.all_reduce.0.forward": forward([parts[int(place[-1])], group([0, 1, 2, 3])], reduced)}

    fault = compare(*write_ops(tmp_path, ops, places=RANKS)).first_fault
    assert (fault.op, fault.kind) == ("Distributed.all_reduce.0.forward", "scaled")
    assert "the number of ranks" in fault.detail


@pytest.mark.parametrize("factors", [{}, {1: 1.2}, {1: 1.2, 0: 20}])
def test_a_pipeline_is_followed_from_send_to_receive(tmp_path, compare, factors):
    """Rank 1 is the first stage. Its fault comes late in its own dump, and still before any of rank 0."""

    def ops(dtype, is_target, place):
        def stage(rank, x, count):
            records = {}
            for call in range(count):
                wrong = factors.get(rank, 1) if is_target and call == count - 1 else 1
                records[f"Torch.mul.{call}.forward"] = forward(
                    [x], x := (x.astype(np.float32) * 1.5 * wrong).astype(dtype)
                )
            return records, x

        records, sent = stage(1, normal(32, 64).astype(dtype), 6)
        if place == "rank1":
            return records | {"Distributed.send.0.forward": {"input_args": [sent, 0], "output": []}}
        return {"Distributed.recv.0.forward": forward([None, 1], sent)} | stage(0, sent, 1)[0]

    result = compare(*write_ops(tmp_path, ops, places=RANKS[:2]))
    assert list(result.faults["rank"]) == list(factors)
    assert result.verdict == ("fail" if factors else "pass")


def test_ranks_of_more_rows_than_a_block_are_judged_alike(tmp_path, compare, monkeypatch):
    def ops(dtype, is_target, place):
        parts = [(normal(8, 64, seed=r) * (3 if is_target and r == 2 else 2)).astype(dtype) for r in range(4)]
        rank = int(place[-1])
        return {
            "Torch.mul.0.forward": forward([normal(8, 64, seed=rank).astype(dtype)], parts[rank]),
            "Distributed.all_reduce.0.forward": forward([parts[rank], group([0, 1, 2, 3])], sum(parts)),
        }

    pair = write_ops(tmp_path, ops, places=RANKS, mode="statistics")
    whole = compare(*pair)
    monkeypatch.setattr("tensordrift.diagnosis.table._BLOCK", 3)
    split = compare(*pair)
    assert list(split.faults["rank"]) == list(whole.faults["rank"]) == [2]
    assert split.tensors.drop(columns="run_id").equals(whole.tensors.drop(columns="run_id"))
