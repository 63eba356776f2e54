import random

from tensordrift.formats.records import Op, Tensor
from tensordrift.pairing.alignment import align
from tensordrift.vocabulary import Role
from tests.dumps import forward, normal, write_msprobe


def trace(calls):
    """Ops numbered as a dumper numbers them, from (api, shape) pairs."""
    counts, ops = {}, []
    for api, shape in calls:
        counts[api] = counts.get(api, -1) + 1
        ops.append(Op(f"{api}.{counts[api]}", api, [Tensor("x", "output.0", Role.OUTPUT, "float32", shape)]))
    return ops


def test_extra_and_missing_calls_shift_nothing():
    rng = random.Random(0)
    calls = [(f"api{rng.randrange(20)}", (rng.randrange(2, 50),)) for _ in range(10_000)]
    kept = [at for at in range(len(calls)) if at % 97]
    target = [each for at in kept for each in [("api3", (99,))] * (at % 97 == 50) + [calls[at]]]
    partners = align(trace(target), trace(calls))
    assert len(partners) == len(kept)
    assert all(target[t] == calls[g] for t, g in partners.items())


def test_a_backward_op_follows_its_forward_op(tmp_path, compare):
    def ops(shapes):
        records = {f"Torch.mul.{at}.forward": forward([normal(n)], normal(n)) for at, n in enumerate(shapes)}
        gradients = {at: {"input": [normal(n)], "output": [normal(n)]} for at, n in enumerate(shapes)}
        return records | {f"Torch.mul.{at}.backward": gradients[at] for at in reversed(gradients)}

    shapes = list(range(2, 14))
    result = compare(write_msprobe(tmp_path / "t", ops([99, *shapes])), write_msprobe(tmp_path / "g", ops(shapes)))
    partners = dict(zip(result.tensors.name, result.tensors.golden_name, strict=True))
    assert partners["Torch.mul.1.backward.output.0"] == "Torch.mul.0.backward.output.0"
    assert (result.verdict, result.counts) == ("pass", {"identical": 48, "only_target": 4})
