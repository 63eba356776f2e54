"""torch.compile, scripted modules and DataParallel's replicas."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional

import tensordrift
from tests.capturing.llama import Llama, batch, loss_of, train


class Backend:
    """Runs each graph as it was traced, and keeps its code. A faulty one compiles SiLU as GELU."""

    def __init__(self, is_faulty=False):
        torch._dynamo.reset()
        self.is_faulty, self.graphs = is_faulty, []

    def __call__(self, graph, _):
        self.graphs.append([str(node.target) for node in graph.graph.nodes])
        for node in graph.graph.nodes:
            if self.is_faulty and node.target is functional.silu:
                node.target = functional.gelu
        graph.recompile()
        return graph.forward


def wrapped(model, **options):
    model.layers[1] = torch.compile(model.layers[1], **options)
    return model


def in_place(model, **options):
    model.layers[1].compile(**options)
    return model


def of_forward(model, **options):
    model.layers[1].forward = torch.compile(model.layers[1].forward, **options)
    return model


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    return train(tmp_path_factory.mktemp("golden"), steps=2)


@pytest.mark.parametrize(
    ("how", "level", "region"),
    [
        (torch.compile, "functions", "Module.Llama"),
        (wrapped, "modules", "Module.layers.1.Layer"),
        (in_place, "functions", "Module.layers.1.Layer"),
        (of_forward, "modules", "Module.layers.1.Layer"),
    ],
)
def test_a_region_is_recorded_at_its_boundary_and_compiled_as_ever(
    tmp_path, compare_only, sql, golden, how, level, region
):
    loss_of(how(Llama(), backend=(plain := Backend())), batch()).backward()
    healthy = train(tmp_path / "healthy", how(Llama(), backend=(captured := Backend())), steps=2, level=level)
    assert captured.graphs == plain.graphs
    result = compare_only(healthy, golden)
    assert (result.verdict, set(result.counts)) == ("pass", {"identical", "skipped"})
    assert f"what was compiled is recorded at its boundary, with its weights: {region}." in str(sql("FROM runs"))
    assert compare_only(golden, healthy).verdict == "pass"

    faulty = train(tmp_path / "faulty", how(Llama(), backend=Backend(is_faulty=True)), steps=2, level=level)
    assert compare_only(faulty, golden).first_fault.op == f"{region}.forward.0"


@pytest.mark.parametrize(("scale", "op"), [(1, None), (1.5, "Module.layers.0.mlp.up_proj.Linear.parameters_grad.0")])
def test_gradients_inside_a_region_are_compared_under_autocast(tmp_path, compare_only, golden, scale, op):
    """The capture is given the model, and the loop calls its wrapper."""
    torch._dynamo.reset()
    model = Llama()
    model.layers[0].mlp.up_proj.weight.register_hook(lambda gradient: scale * gradient)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with tensordrift.capture(model, tmp_path / "t"):
        with torch.autocast("cpu"):
            loss = loss_of(compiled, batch())
        loss.backward()
    result = compare_only(tmp_path / "t", golden, steps=0)
    assert (result.verdict, result.first_fault and result.first_fault.op) == ("fail" if op else "pass", op)


def test_a_model_inside_a_compiled_function_is_no_pass(tmp_path, compare_only):
    model, backend = Llama(), Backend()
    with pytest.warns(UserWarning, match="compile the model"), tensordrift.capture(model, tmp_path / "t"):
        torch.compile(loss_of, backend=backend, fullgraph=True)(model, batch()).backward()
    assert "none of its calls could be recorded" in compare_only(tmp_path / "t", tmp_path / "t").problems[0]


def test_modules_that_a_compiled_function_calls_are_noted(tmp_path, compare_only, sql):
    model = Llama()
    layer = model.layers[1]
    inner = torch.compile(lambda x: x + layer.mlp(layer.post_norm(x)), backend=Backend(), fullgraph=True)
    layer.forward = lambda x, start: inner(x + layer.attn(layer.input_norm(x), start))
    target = train(tmp_path / "t", model, steps=1, level="functions")
    compare_only(target, target)
    assert "a compiled function calls are not recorded, which may be these: Module.layers.1.mlp" in str(
        sql("FROM runs")
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module_keeps_its_weights(tmp_path, compare_only, golden):
    model = Llama()
    model.layers[0].mlp = torch.jit.script(model.layers[0].mlp)
    assert compare_only(train(tmp_path / "healthy", model, steps=1), golden, steps=0).verdict == "pass"
    model = Llama()
    model.layers[0].mlp.up_proj.weight.data *= 2
    model.layers[0].mlp = torch.jit.script(model.layers[0].mlp)
    fault = compare_only(train(tmp_path / "faulty", model, steps=1), golden, steps=0).first_fault
    assert fault.tensor == "Module.layers.0.mlp.up_proj.Linear.forward.0.parameters.weight"


def test_a_replica_of_data_parallel_is_refused(tmp_path):
    """DataParallel makes none without GPUs, so this makes one as it does."""
    model = Llama()
    with pytest.raises(RuntimeError, match="DistributedDataParallel"), tensordrift.capture(model, tmp_path):
        model._replicate_for_data_parallel()(batch())
