"""Pairing by samples in other tools' dumps: SGLang's requests, and msprobe's calls of a root module."""

import numpy as np
import pytest

from tests.dumps import forward, normal, write_msprobe
from tests.formats.sglang_dumps import Dumper

TABLE, HEAD = normal(40, 64), normal(64, 40, seed=1)
TEXTS = {"a": [3, 9, 27, 1, 5], "b": [4, 4, 12, 30, 7], "c": [11, 2, 19, 6, 21, 33, 14]}
# What a server computes in each step: a request, and a run of its positions. "c" comes late, and "b" leaves early.
SERVED = [
    [("a", 0, 2), ("b", 0, 3)],
    [("b", 3, 4), ("a", 2, 3)],
    [("c", 0, 5)],
    [("a", 3, 4), ("c", 5, 6), ("b", 4, 5)],
    [("c", 6, 7), ("a", 4, 5)],
]
WHOLE = [[(name, 0, len(text)) for name, text in TEXTS.items()]]


def hidden(text):
    """Each token's state depends on all before it."""
    return np.tanh(TABLE[text].cumsum(0))


def serve(folder, steps, *, named=True, wrong=None):
    dump = Dumper(folder)
    for step, pieces in enumerate(steps):
        states = {name: hidden(text) for name, text in TEXTS.items()}
        if wrong:
            states[wrong[0]][wrong[1]] *= -1
        flat = np.concatenate([states[name][start:stop] for name, start, stop in pieces])
        dump("input_ids", np.concatenate([TEXTS[name][start:stop] for name, start, stop in pieces]), step=step)
        dump("positions", np.concatenate([np.arange(start, stop) for _, start, stop in pieces]), step=step)
        dump("seq_lens", np.array([stop for _, _, stop in pieces]), step=step)
        if named:
            dump("rids", [f"{folder.name} {name}" for name, _, _ in pieces], step=step)
        dump("embedded", np.concatenate([TABLE[TEXTS[name][start:stop]] for name, start, stop in pieces]), step=step)
        dump("hidden", flat, step=step)
        dump("logits", np.stack([states[name][stop - 1] for name, _, stop in pieces]) @ HEAD, step=step)
    return folder


@pytest.mark.parametrize("named", [True, False])
def test_a_server_s_requests_come_and_go(compare, tmp_path, named):
    result = compare(serve(tmp_path / "target", SERVED, named=named), serve(tmp_path / "golden", WHOLE, named=named))
    counts = result.tensors.set_index("name").n
    assert (result.verdict, counts["hidden"], counts["logits"]) == ("pass", 17 * 64, 3 * 40), result


def test_a_server_s_wrong_token_is_named(compare, tmp_path):
    fault = compare(serve(tmp_path / "target", SERVED, wrong=("c", 5)), serve(tmp_path / "golden", WHOLE)).first_fault
    assert (fault.op, "first in sequence 2, position 5 (the target's step 3)" in fault.detail) == ("hidden", True)


def train(folder, batches, kept=1):
    """`kept` is how much of its gradient a weight keeps from one pass to the next."""
    ops, parents, total = {}, {}, 0
    for call, names in enumerate(batches):
        ids = np.array([TEXTS[name][:5] for name in names])
        states = np.stack([hidden(row) for row in ids])
        head, model, arriving = f"Module.head.Head.{{}}.{call}", f"Module.Model.{{}}.{call}", np.sin(states @ HEAD)
        total = kept * total + np.einsum("btw,btv->wv", states, arriving)
        ops[head.format("forward")] = forward([states], states @ HEAD, weight=HEAD)
        ops[model.format("forward")] = forward([ids], states @ HEAD)
        ops[head.format("parameters_grad")] = {"weight": total}
        ops[head.format("backward")] = {"input": [arriving], "output": [arriving @ HEAD.T]}
        parents |= {head.format("forward"): model.format("forward"), model.format("forward"): None}
    return write_msprobe(folder, ops, parents=parents)


@pytest.mark.parametrize(("kept", "op"), [(1, None), (0, "Module.head.Head.parameters_grad.0")])
def test_msprobe_s_gradients_accumulate(compare, tmp_path, kept, op):
    result = compare(train(tmp_path / "target", ["ca", "b"], kept), train(tmp_path / "golden", ["abc"]))
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if op else "pass", op)
