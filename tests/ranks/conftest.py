import pytest

from tests.dumps import BF16, forward, normal, write_msprobe


@pytest.fixture
def write_ranks(tmp_path):
    """Writes both sides of a run in which every rank computes a term, and an all-reduce adds them."""

    def write(count=4, bad=None, mode="tensor", text="plain"):
        group = {"type": "torch.ProcessGroup", "group_ranks": list(range(count))}
        for side, dtype in (("golden", "f4"), ("target", BF16)):
            x = normal(8, 64).astype(dtype)
            scales = [3 if (side, rank) == ("target", bad) else 1 for rank in range(count)]
            terms = [(normal(8, 64, seed=rank + 1) * scales[rank]).astype(dtype) for rank in range(count)]
            total = sum(term.astype("f4") for term in terms).astype(dtype)
            for rank, term in enumerate(terms):
                ops = {
                    "Torch.mul.0.forward": forward([x, text], term),
                    "Distributed.all_reduce.0.forward": forward([term], total) | {"input_kwargs": {"group": group}},
                }
                if rank != 1:
                    ops["Torch.abs.0.forward"] = forward([total], abs(total))
                write_msprobe(tmp_path / side / "step0" / f"rank{rank}", ops, mode=mode)
        return tmp_path / "target", tmp_path / "golden"

    return write


@pytest.fixture
def write_results(write_ranks, cli, in_process, tmp_path):
    """Writes such a run's results as msprobe does."""

    def write(*flags, **run):
        target, golden = write_ranks(**run)
        cli("msprobe", "compare", "-tp", target, "-gp", golden, "-o", tmp_path / "结果 1", *flags, *in_process)
        return tmp_path / "结果 1"

    return write
