"""A noise run serves under every way of pairing."""

import numpy as np
import pytest
import yaml

from tensordrift.tensors.placements import Shard
from tests.ascend.networks import IMAGE, compiled, framework
from tests.dumps import normal, rows_of, write_npy
from tests.sharding import write_cut

X = normal(8, 16)


@pytest.mark.parametrize("ruled", [True, False])
def test_a_tree_of_models(tmp_path, compare, ruled):
    for name in "ab":
        compiled(tmp_path / f"t/20240101000000/0/{name}/1/0", name=name).rules(tmp_path / f"rules/{name}.json")
    noise, rules = framework(tmp_path / "n", image=IMAGE * 1.001), tmp_path / "rules" if ruled else None
    rows = compare(tmp_path / "t", framework(tmp_path / "g"), noise_run=noise, fusion_rules=rules).tensors
    assert list(rows.noise_rel_l2[rows.name == "image:output:0"]) == pytest.approx([1e-3] * 2, rel=0.01)


@pytest.mark.parametrize("mesh", [None, {"tp": 2}])
def test_shards(tmp_path, compare, mesh):
    def write(name, array, mesh):
        return write_cut(tmp_path / name, {"a": (array, [("tp", Shard(0))])}, mesh)

    noise = write("n", X * 1.001, mesh)
    result = compare(write("t", X, {"tp": 4}), write("g", X, mesh), noise_run=noise, shards="auto")
    assert (result.verdict, list(result.tensors.noise_rel_l2)) == ("pass", pytest.approx([1e-3], rel=0.01))


def test_padded_positions_are_no_noise(tmp_path, compare):
    np.save(tmp_path / "mask.npy", kept := np.arange(8) < 7)
    (mapping := tmp_path / "mapping.yaml").write_text(yaml.safe_dump({"padding": {"mask": "mask.npy"}}))
    golden, noise = write_npy(tmp_path / "g", {"x": X}), write_npy(tmp_path / "n", {"x": X + 0.2 * ~kept[:, None]})
    for name, gain, verdict in (("healthy", 1, "pass"), ("faulty", 1.1, "fail")):
        result = compare(write_npy(tmp_path / name, {"x": X * gain}), golden, noise_run=noise, mapping=mapping)
        assert (result.verdict, rows_of(result)["x"].noise_rel_l2) == (verdict, 0)


def test_a_target_that_is_its_own_noise_is_noted(tmp_path, cli, in_process):
    target = write_npy(tmp_path / "t", {"x": X * 1.05})
    (tmp_path / "link").symlink_to(target)
    output = cli("compare", target, write_npy(tmp_path / "g", {"x": X}), "--noise-run", tmp_path / "link", *in_process)
    assert "its own noise run" in output.out
