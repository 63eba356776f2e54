import pytest

from tensordrift.pairing.shards.stages import stage_ranks
from tests.dumps import forward, normal, write_msprobe


def test_the_stages_of_a_mesh():
    assert stage_ranks({"dp": 2, "pp": 2, "tp": 2}) == [(0, 1, 4, 5), (2, 3, 6, 7)]
    assert stage_ranks({"tp": 2}) == [(0, 1)]


def write_stage(folder, layers, schedule, bad=None):
    """Layers inside a module that spans all stages, each followed by a call of an API. Numbers start from 0."""
    ops, parents = {}, {}
    for phase, batch in schedule:
        body, x = f"Module.body.Body.{phase}.{batch}", normal(4, 16, seed=batch)
        sign, order = (1, layers) if phase == "forward" else (-1, layers[::-1])

        def at(depth, x=x, sign=sign, phase=phase, batch=batch):
            """What crosses the boundary before a layer."""
            return x * sign * (depth + 1) * (2 if bad and bad[:2] == (phase, batch) and depth <= bad[2] else 1)

        for layer in order:
            ends, local = (at(layer), at(layer + 1))[::sign], layer - layers[0]
            name = f"Module.body.layers.{local}.Layer.{phase}.{batch}"
            ops[name], parents[name] = forward([ends[0]], ends[1]), body
            if phase == "forward":
                ops[f"Torch.abs.{batch * len(layers) + local}.forward"] = forward([ends[1]], abs(ends[1]))
        first, last = (at(layers[0]), at(layers[-1] + 1))[::sign]
        ops[body] = forward([first], last)
    return write_msprobe(folder, ops, parents=parents)


@pytest.mark.parametrize("bad", [None, ("backward", 1, 3)])
def test_micro_batches_flow_through_the_stages_and_back(tmp_path, compare, bad):
    in_turn = [(phase, batch) for batch in (0, 1) for phase in ("forward", "backward")]
    write_stage(tmp_path / "target/rank0", [0, 1], sorted(in_turn, key=lambda step: step[0], reverse=True), bad)
    write_stage(tmp_path / "target/rank1", [2, 3], in_turn, bad)
    golden = write_stage(tmp_path / "golden", [0, 1, 2, 3], in_turn)
    (tmp_path / "shards.yaml").write_text("mesh: {pp: 2}")
    result = compare(tmp_path / "target", golden, shards=tmp_path / "shards.yaml")
    if bad:
        assert result.first_fault.op == "Module.body.layers.3.Layer.backward.1"
    else:
        assert result.counts == {"identical": len(result.tensors)}
        assert "stage1/Torch.abs.0.forward" in set(result.tensors.op)
