"""What is stored: `include` and `exclude`, unchanged tensors, and what the run says of itself."""

import shutil
import subprocess
import sys

import pytest

pytest.importorskip("torch")

import torch

import tensordrift
from tests.capturing.llama import Llama, train


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("golden"))


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("keywords", "kept", "dropped"),
    [
        ({"include": "layers.1"}, "layers.1.mlp.up_proj", "layers.0"),
        ({"include": "Attention", "exclude": ["*.o_proj"]}, "0.attn.q_proj", "o_proj"),
        ({"exclude": ["embed", "head"]}, "Module.norm", "Module.embed"),
        ({"exclude": "*.weight"}, "parameters.bias", r"\.weight"),
    ],
)
def test_a_part_passes_against_the_whole_under_autocast(tmp_path, compare, golden, keywords, kept, dropped):
    target = train(tmp_path / "t", Llama(fused=False), autocast=True, **keywords)
    result = compare(target, golden)
    names = result.tensors.name[result.tensors.evidence.notna()]
    assert (result.verdict, set(result.counts)) == ("pass", {"identical", "ok", "skipped"})
    assert (names.str.contains(kept).any(), names.str.contains(dropped).any()) == (True, False)
    assert size(target) < 0.9 * size(golden)


@pytest.mark.parametrize(("layer", "op"), [(0, "Module.layers.1."), (1, "Module.layers.1.mlp.down_proj.Linear")])
def test_a_fault_shows_in_the_next_module_that_is_recorded(tmp_path, compare_only, golden, layer, op):
    model = Llama()
    model.layers[layer].mlp.down_proj.register_forward_hook(lambda _, __, output: 3 * output)
    assert compare_only(
        train(tmp_path / "t", model, include="layers.1", autocast=True), golden
    ).first_fault.op.startswith(op)


def test_a_bias_may_wander_with_no_matrix_recorded_and_may_not_jump(tmp_path, compare_only, golden):
    healthy = compare_only(train(tmp_path / "healthy", exclude="*.weight", autocast=True), golden)
    assert (healthy.verdict, "measured_update" in set(healthy.tensors.allowance)) == ("pass", True)

    def spoil(model):
        model.layers[0].attn.v_proj.bias.data[3] += 0.05

    faulty = train(tmp_path / "faulty", exclude="*.weight", autocast=True, recorded=False, clip=spoil)
    assert compare_only(faulty, golden).first_fault.tensor.endswith("0.attn.v_proj.Linear.forward.0.parameters.bias")


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"include": "mlp"}, ValueError, "Did you mean 'layers.0.mlp'|Did you mean 'layers.1.mlp'"),
        ({"exclude": [3]}, TypeError, "exclude takes a pattern"),
        ({"level": "ops"}, ValueError, "'modules' or 'functions'"),
        ({"labels": ["a"]}, TypeError, "takes a dict"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, keywords, error, words):
    with pytest.raises(error, match=words), tensordrift.capture(Llama(), tmp_path / "t", **keywords):
        pass
    assert not (tmp_path / "t").exists()


def test_an_unchanged_tensor_is_stored_once(tmp_path, compare_only):
    torch.manual_seed(0)
    model = torch.nn.Linear(256, 256)
    for side in "tg":
        with tensordrift.capture(model, tmp_path / side) as run, torch.no_grad():
            for step in range(4):
                model(torch.full((256,), step + (side == "t") * 1e-6))
                run.step()
    assert size(tmp_path / "t") < 1.1 * model.weight.nbytes
    assert compare_only(tmp_path / "t/step3", tmp_path / "g/step3").verdict == "pass"
    shutil.rmtree(tmp_path / "t/step0")
    assert "copy this run's step0 too" in compare_only(tmp_path / "t", tmp_path / "g", steps=3).problems[0]


def test_the_commit_versions_switches_and_labels_reach_the_run(tmp_path, cli, in_process, sql, monkeypatch):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    git("init")
    commits = []
    for side, precision in ("golden", "ieee"), ("target", "tf32"):
        git("commit", "--allow-empty", "-m", side)
        commits.append(git("rev-parse", "HEAD"))
        before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, precision
        try:
            train(tmp_path / side, steps=1, labels={"kernels": side, "job": "llama", "seed": 0})
        finally:
            torch.backends.cuda.matmul.fp32_precision = before
    output = cli("compare", "target", "golden", "--label", "job=night", "--no-recompute", *in_process)
    differences = f"commit ({commits[1]} against {commits[0]}), tf32_matmul (on against off), kernels (target against"
    assert (output.code, differences in " ".join(output.out.split())) == (0, True)
    [run] = sql("SELECT labels, target_environment, golden_environment FROM runs")
    assert run["labels"] == {"kernels": "target", "job": "night", "seed": "0"}
    assert (run["target_environment"]["torch"], run["golden_environment"]["commit"]) == (torch.__version__, commits[0])
    assert run["target_environment"]["device"].startswith("cpu")
