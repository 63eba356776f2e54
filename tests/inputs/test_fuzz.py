"""Each reader of the spine, fuzzed through `compare`. FUZZ_ROUNDS=200 looks wider than CI has time for."""

import json
import os
import random
import zipfile
from functools import partial

import numpy as np
import pytest
import yaml

from tensordrift.settings import load_settings
from tests.conftest import IN_PROCESS
from tests.dumps import dictionary, forward, normal, plain, tensor, write_msprobe, write_pt, write_safetensors
from tests.inputs.mutations import mangled, mutated

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "6"))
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

    def run(path, damage, *flags, may_pass=False):
        arguments = "compare", tmp_path / "target", tmp_path / "golden", *(flags or in_process)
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
