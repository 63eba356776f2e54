"""Each reader, fuzzed through a whole run. FUZZ_ROUNDS=200 looks wider than CI has time for."""

import json
import random
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import yaml

from tensordrift.settings import load_settings
from tests.ascend import networks
from tests.ascend.graphs import container, laid, overflow_record, write_golden, write_op
from tests.checkpoints.writers import sharded, write_flex, write_indexed
from tests.conftest import IN_PROCESS
from tests.dumps import (
    SAMPLES,
    dictionary,
    forward,
    normal,
    plain,
    tensor,
    unpack_sample,
    write_msprobe,
    write_pt,
    write_safetensors,
)
from tests.formats.atb_dumps import write_round
from tests.formats.sglang_dumps import Dumper
from tests.inputs.mutations import ROUNDS, mangled, mutated
from tests.sharding import write_mlps

FED, GOOD = normal(4, 8), normal(4, 8, seed=1)
BAD = GOOD * 2
LAYER, BLOCK, REDUCE = "Module.h.0.Linear.forward.0", "Module.h.Block.forward.0", "Distributed.all_reduce.0.forward"
MAPPINGS = {
    "ours": {
        "rename": [{"target": "h.{n}", "golden": "h.{n}"}, {"target": "Linear.*", "golden": "Linear.*"}],
        "tensors": [
            {
                "target": {"name": ["*.input.0", "*.output.0"], "steps": [{"concatenate": 0}, {"reshape": [-1, 8]}]},
                "golden": {
                    "name": ["*.input.0", "*.output.0"],
                    "steps": [
                        "transpose",
                        {"concatenate": 1},
                        {"transpose": [1, 0]},
                        {"slice": {"axis": 0, "stop": 8}},
                    ],
                },
            }
        ],
        "padding": [{"mask": "*.input.0", "match": "Module.*", "axes": [0, 1]}],
        "ignore": ["*.cache.*"],
    },
    "data": {f"{LAYER}.output.0": f"{LAYER}.output.0"},
    "cell": {"h.0.Linear": "h.0.Linear"},
    "layer": {"Cell": {"h": "h"}, "Block": {"0": "0"}},
    "api": [{"ms_api": "Distributed.all_reduce", "pt_api": "Distributed.all_reduce", "ms_args": [0], "pt_args": [0]}],
}


@pytest.fixture
def fuzz(cli, in_process, tmp_path):
    """Damages a file again and again. The target has a fault, so that a pass is always wrong."""

    def run(path, damage, *flags, may_pass=False, command="compare"):
        arguments = command, tmp_path / "target", tmp_path / "golden", *(flags or in_process)
        assert cli(*arguments).code == 1
        for seed in range(ROUNDS):
            path.write_bytes(damage(random.Random(f"{path.name} {seed}")))
            output = cli(*arguments)
            assert output.code in (1, 2, 3) or (may_pass and output.code == 0), (seed, output)
            assert "\x1b" not in output.out + output.err

    return run


def as_json(document):
    return lambda random: json.dumps(mutated(document, random)).encode()


def as_yaml(document):
    return lambda random: yaml.safe_dump(mutated(document, random)).encode()


def write_model(folder, output, mode="tensor"):
    group = {"type": "torch.ProcessGroup", "group_ranks": [0]}
    ops = {
        REDUCE: {"input_args": [FED], "input_kwargs": {"group": group, "async_op": False}, "output": [FED]},
        LAYER: forward([FED, 2, None], output, weight=FED),
        BLOCK: forward([FED], FED),
        "Module.h.0.Linear.backward.0": {"input": [FED], "output": [FED]},
        "Module.h.0.Linear.parameters_grad.0": {"weight": FED},
    }
    write_msprobe(folder, ops, mode=mode, parents={LAYER: BLOCK, REDUCE: [BLOCK, 0], BLOCK: None})
    frames = ["File /model.py, line 7, in forward, \n y = self.h(x)"]
    (folder / "stack.json").write_text(json.dumps({"0": [[LAYER, REDUCE], frames], BLOCK: frames}))


def write_capture(folder, output):
    folder.mkdir()
    write_safetensors(folder / "0.safetensors", {"x": FED, "y": output})
    tensors = [
        {"name": f"{LAYER}.input.0", "role": "input", "file": "0.safetensors", "key": "x"},
        {"name": f"{LAYER}.input.1", "role": "input", "value": 2},
        {"name": f"{LAYER}.output.0", "role": "output", "file": "0.safetensors", "key": "y"},
    ]
    ops = [{"name": LAYER, "type": "Linear", "phase": "forward", "parent": BLOCK, "source": "a:1", "tensors": tensors}]
    around = [tensors[0] | {"name": f"{BLOCK}.{role}.0", "role": role} for role in ("input", "output")]
    ops.append({"name": BLOCK, "type": "Block", "phase": "forward", "tensors": around})
    (folder / "capture.json").write_text(json.dumps({"version": 1, "ops": ops}))


def write_both(tmp_path, write):
    write(tmp_path / "target", BAD)
    write(tmp_path / "golden", GOOD)


@pytest.mark.parametrize("side", ["target", "golden"])
@pytest.mark.parametrize(
    ("write", "name"),
    [
        pytest.param(write_model, "dump.json", id="tensors"),
        pytest.param(partial(write_model, mode="statistics"), "dump.json", id="statistics"),
        pytest.param(partial(write_model, mode="md5"), "dump.json", id="checksums"),
        pytest.param(write_model, "stack.json", id="stack"),
        pytest.param(write_model, "construct.json", id="construct"),
        pytest.param(write_capture, "capture.json", id="capture"),
    ],
)
def test_a_damaged_manifest_never_passes(fuzz, tmp_path, write, name, side):
    write_both(tmp_path, write)
    path = tmp_path / side / name
    fuzz(path, as_json(json.loads(path.read_text())))


def _write_state(path, array, **options):
    write_pt(path, array, opcodes=dictionary(step=plain(3), w=tensor(array)), **options)


WRITERS = {
    "x.npy": np.save,
    "pickled.npy": lambda path, array: np.save(path, {"a": FED, "w": array}),
    "x.txt": np.savetxt,
    "x.csv": partial(np.savetxt, delimiter=",", fmt="%.9g"),
    "x.npz": lambda path, array: np.savez(path, a=FED, w=array),
    "deflated.npz": lambda path, array: np.savez_compressed(path, a=FED, w=array),
    "x.safetensors": lambda path, array: write_safetensors(path, {"a": FED, "w": array}),
    "x.pt": _write_state,
    "deflated.pt": partial(_write_state, compression=zipfile.ZIP_DEFLATED),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_of_tensors_never_passes(fuzz, tmp_path, name):
    write_both(tmp_path, lambda folder, array: (folder.mkdir(), WRITERS[name](folder / name, array)))
    path = tmp_path / "target" / name
    content = path.read_bytes()
    fuzz(path, partial(mangled, content, spared=BAD.tobytes() * (BAD.tobytes() in content)))


def test_a_damaged_file_is_not_read_by_the_layout_of_a_sound_one(fuzz, tmp_path):
    write_both(tmp_path, write_model)
    path = tmp_path / "target" / "dump_tensor_data" / f"{LAYER}.output.0.pt"
    fuzz(path, partial(mangled, path.read_bytes(), spared=BAD.tobytes()))


def test_a_safetensors_header_with_odd_values_never_passes(fuzz, tmp_path):
    write_both(tmp_path, write_capture)
    path = tmp_path / "target" / "0.safetensors"
    header, data = path.read_bytes()[8 : -2 * BAD.nbytes], path.read_bytes()[-2 * BAD.nbytes :]
    damage = as_json(json.loads(header))
    fuzz(path, lambda random: len(text := damage(random)).to_bytes(8, "little") + text + data)


@pytest.mark.parametrize("kind", MAPPINGS)
def test_an_odd_mapping_is_applied_or_explained(fuzz, in_process, tmp_path, kind):
    write_both(tmp_path, write_model)
    path = tmp_path / f"{kind}.yaml"
    path.write_text(yaml.safe_dump(MAPPINGS[kind]))
    fuzz(path, as_yaml(MAPPINGS[kind]), *in_process, "--mapping", path, may_pass=kind == "ours")


@pytest.mark.parametrize("whole", [True, False])
def test_odd_settings_are_applied_or_explained(fuzz, tmp_path, whole):
    write_both(tmp_path, write_model)
    rules = {"precision": "bfloat16", "overrides": [{"match": "*.input.*", "rel_l2": 0.1, "atol": 1, "cosine": 0.9}]}
    rules["margins"] = load_settings().rules.margins.model_dump()
    settings = {"rules": rules, "raw_files": [{"match": "*", "dtype": "bf16", "shape": [-1]}]}
    path, fixed = tmp_path / "settings.yaml", f"resources: {json.dumps(IN_PROCESS['resources'])}\n".encode()
    path.write_bytes(fixed + (content := yaml.safe_dump(settings).encode()))
    damage = as_yaml(settings) if whole else partial(mangled, content)
    fuzz(path, lambda random: fixed + damage(random), "--direct", "--config", path, may_pass=True)


def write_graph(tmp_path):
    model = networks.compiled(tmp_path / "target", gain=1.3)
    networks.framework(tmp_path / "golden")
    return model


@pytest.mark.parametrize("ruled", [True, False])
def test_a_damaged_header_of_a_device_never_passes(fuzz, in_process, tmp_path, ruled):
    model = write_graph(tmp_path)
    path = model.files["conv1relu1" if ruled else "conv2"]
    content, rules = path.read_bytes(), ("--fusion-rules", model.rules()) * ruled
    values = content[8 + int.from_bytes(content[:8], "little") :]
    fuzz(path, partial(mangled, content, spared=values), *in_process, *rules)


def test_odd_rules_are_applied_or_explained(fuzz, in_process, tmp_path):
    path = write_graph(tmp_path).rules()
    fuzz(path, as_json(json.loads(path.read_text())), *in_process, "--fusion-rules", path)


def test_damaged_names_of_files_never_pass(fuzz, tmp_path):
    file = write_graph(tmp_path).files["conv2"]
    file.rename(file.with_name("123"))
    (path := file.with_name("mapping.csv")).write_text(f"123,{file.name}\n")
    fuzz(path, partial(mangled, path.read_bytes()))


def test_a_damaged_overflow_record_hides_no_fault(fuzz, tmp_path):
    write_graph(tmp_path)
    path = write_op(tmp_path / "target", "Node_OpDebug", [overflow_record(7)], kind="Opdebug", task=9)
    fuzz(path, partial(mangled, path.read_bytes()))


def test_an_odd_record_of_slices_never_passes(fuzz, tmp_path):
    x, cuts = normal(2, 20, 4, 2), [[1, 1, 2, 1, 1]]
    boxes = [[[{"lower": a, "higher": b} for a, b in ((0, 2), (0, 2), (at, at + 2), (0, 2), (0, 16))]] for at in (0, 2)]
    plan = {"threadMode": 1, "slice_instance_num": 2, "outputCutList": cuts, "output_tensor_slice": boxes}
    pieces = [replace(laid(piece), logical=x.shape) for piece in (x[:, :, :2], x[:, :, 2:] * 2)]
    write_golden(tmp_path / "golden", {"op": x})
    path, _ = (
        write_op(tmp_path / "target", "op", [piece], suffix=f".4.1.{thread}.0", attribute=plan)
        for thread, piece in enumerate(pieces)
    )
    fuzz(path, lambda random: container(pieces[:1], attribute=json.dumps(mutated(plan, random))))


def test_odd_shards_are_applied_or_explained(fuzz, in_process, tmp_path):
    write_mlps(tmp_path / "target", {"tp": 2}, layers=1, unreduced=0)
    write_mlps(tmp_path / "golden", layers=1)
    tensors = {"*.gate_up.*.weight": "shard 0 groups 2", "*.down.local.*.output.0": {"tp": "partial"}}
    (path := tmp_path / "shards.yaml").write_text(yaml.safe_dump(shards := {"mesh": {"tp": 2}, "tensors": tensors}))
    fuzz(path, as_yaml(shards), *in_process, "--shards", path)


def test_odd_metadata_of_sglang_never_passes(fuzz, tmp_path):
    Dumper(tmp_path / "golden")("x", GOOD)
    for rank, piece in enumerate((GOOD[:, :4], BAD[:, 4:])):
        dump = Dumper(tmp_path / "target", rank, 2, tp=(rank, 2))
        path = dump("x", piece, "t h[tp]")
    meta = dump.meta | {"dims": "t h[tp]", "name": "x"}

    def damage(random):
        opcodes = dictionary(value=tensor(piece), meta=plain(mutated(meta, random)))
        return write_pt(tmp_path / "odd.pt", piece, opcodes=opcodes).read_bytes()

    fuzz(path, damage)


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_damaged_statistics_of_atb_never_pass(fuzz, tmp_path, task):
    write_both(tmp_path, lambda folder, array: write_round(folder, {"0_A": ([FED], [array])}, task=task))
    [path] = (tmp_path / "target").rglob("statistic.csv")
    fuzz(path, partial(mangled, path.read_bytes()))


def test_odd_results_of_polygraphy_never_pass(fuzz, tmp_path):
    document = json.loads((SAMPLES / "polygraphy/faulty_then_golden.json").read_text())
    shutil.copy(SAMPLES / "polygraphy/golden.json", tmp_path / "golden")
    (path := tmp_path / "target").write_text(json.dumps(document := document | {"lst": document["lst"][:1]}))
    fuzz(path, as_json(document))


def test_an_odd_index_never_passes(fuzz, tmp_path):
    write_both(tmp_path, lambda folder, array: write_indexed(folder, {"a": FED}, {"b": FED, "w": array}))
    path = tmp_path / "target/model.safetensors.index.json"
    fuzz(path, as_json(json.loads(path.read_text())), command="checkpoint")


@pytest.mark.parametrize("name", ["0.metadata", "1_0.distcp"])
def test_a_damaged_sharded_checkpoint_never_passes(fuzz, tmp_path, name):
    write_both(tmp_path, lambda folder, array: write_flex(folder, sharded({"a": FED, "w": array})))
    path = tmp_path / "target" / name
    fuzz(path, partial(mangled, path.read_bytes()), command="checkpoint")


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_a_damaged_archive_never_passes(cli, in_process, tmp_path, kind):
    write_both(tmp_path, write_capture)
    path = Path(shutil.make_archive(tmp_path / "packed", kind, tmp_path / "target"))
    content = path.read_bytes()
    for seed in range(ROUNDS):
        path.write_bytes(mangled(content, random.Random(seed), spared=content[len(content.rstrip(b"\0")) :]))
        assert cli("compare", path, tmp_path / "golden", *in_process).code in (1, 2, 3), seed


@pytest.mark.parametrize("form", ["raw", "typed", "external"])
def test_a_damaged_onnx_tensor_never_passes(fuzz, tmp_path, form):
    dumps = unpack_sample("onnx", tmp_path / "dumps")
    shutil.copytree(dumps / form, tmp_path / "target", ignore=lambda _, names: {*names} - {"FLOAT.pb", "values.data"})
    (tmp_path / "golden").mkdir()
    np.save(tmp_path / "golden/FLOAT.npy", np.load(dumps / "values/FLOAT.npy")[::-1])
    fuzz(path := tmp_path / "target/FLOAT.pb", partial(mangled, path.read_bytes()))


@pytest.mark.parametrize("mode", ["values", "printed"])
def test_an_odd_tree_of_the_debugger_never_passes(fuzz, in_process, tmp_path, mode):
    dumps = unpack_sample("debugger", tmp_path / "dumps") / mode
    (dumps / "faulty").rename(tmp_path / "target")
    (dumps / "golden").rename(tmp_path / "golden")
    [path] = tmp_path.glob("target/*FULL_TENSORS.json")
    fuzz(path, as_json(json.loads(path.read_text())), *in_process, "--no-recompute")


def test_an_odd_capture_of_training_never_passes(fuzz, tmp_path):
    shutil.copytree(SAMPLES / "capture-v2/faulty", tmp_path / "target")
    shutil.copytree(SAMPLES / "capture-v2/golden", tmp_path / "golden")
    fuzz(path := tmp_path / "target/step0/rank0/capture.json", as_json(json.loads(path.read_text())))


@pytest.mark.parametrize("name", ["target", "golden/config.json", "golden/tokenizer.json"])
def test_a_damaged_gguf_file_or_config_never_passes(fuzz, tmp_path, name):
    pytest.importorskip("gguf")
    shutil.copytree(SAMPLES / "gguf/gemma3", tmp_path / "golden")
    shutil.copy(SAMPLES / "gguf/gemma3.gguf", tmp_path / "target")
    for weights in (tmp_path / "golden").glob("*.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    content = (path := tmp_path / name).read_bytes()
    damage = partial(mangled, content, spared=content[3000:]) if name == "target" else as_json(json.loads(content))
    fuzz(path, damage, command="checkpoint")
