"""Writes the samples beside it with SGLang's own dumpers: `pip install torch pyzmq; pip install --no-deps sglang`.

The rest of SGLang needs a GPU, so what the dumpers import from it is replaced here. Ranks take turns in one process.
"""

import importlib.metadata
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

HERE = Path(__file__).parent
TOKENS, WIDTH, PACKED = 12, 8, [0, 8, 12]
ABSENT = "managers.io_struct runtime_context utils layers.logits_processor model_executor.forward_batch_info"


def load(name):
    sys.modules.update({f"sglang.srt.{module}": MagicMock() for module in ABSENT.split()})
    sys.modules["sglang.srt"] = None  # the dumper then does without SGLang's parallel state
    for module in ABSENT.split()[-2:]:
        kinds = ("LogitsProcessorOutput", "ForwardBatch", "PPProxyTensors")
        sys.modules[f"sglang.srt.{module}"] = SimpleNamespace(**{kind: type(kind, (), {}) for kind in kinds})
    path = importlib.metadata.distribution("sglang").locate_file(f"sglang/srt/debug_utils/{name}.py")
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def dumper_of(folder, name, rank=0, ranks=1, parallel=None, **options):
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    module = load("dumper")
    module._plugins[1].collect_parallel_info = lambda: parallel or {}
    module.dumper.configure(enable=True, dir=str(folder), exp_name=name, enable_output_console=False, **options)
    return module.dumper


def zigzag(tokens, rank, ranks):
    chunks = [sequence.chunk(2 * ranks) for sequence in tokens.tensor_split(PACKED[1:-1])]
    return torch.cat([chunk for own in chunks for chunk in (own[rank], own[-1 - rank])])


def annotated(folder, name, dtype, tp=1, cp=1, wrong=None):
    """Two MLP layers over packed sequences. `wrong` is the layer in which the last tp rank scales its product."""
    for rank in range(tp * cp):
        at_cp, at_tp = divmod(rank, tp)
        parallel = {"tp_rank": at_tp, "tp_size": tp, "cp_rank": at_cp, "cp_size": cp}
        dumper = dumper_of(folder, name, rank, tp * cp, parallel, include_parallel_rank_in_filename=True)
        torch.manual_seed(0)
        hidden = zigzag(torch.randn(TOKENS, WIDTH), at_cp, cp).to(dtype)
        dumper.dump("cu_seqlens_q", torch.tensor(PACKED, dtype=torch.int32))
        dumper.dump("rids", [f"request of {name}"])
        for layer in range(2):
            dumper.set_ctx(layer_id=layer)
            ups, downs = torch.randn(2, 2 * WIDTH, WIDTH).div(3).to(dtype)
            inner = [torch.tanh(hidden @ up.T) for up in ups.chunk(tp)]
            terms = [part @ down for part, down in zip(inner, downs.chunk(tp), strict=True)]
            terms[-1] *= 1.5 if layer == wrong else 1
            hidden = hidden + sum(terms)
            dumper.dump("mlp_inner", inner[at_tp].clone(), dims="t[cp:zigzag] f[tp]")
            dumper.dump("mlp_out", terms[at_tp].clone(), dims="t[cp:zigzag] h[tp:partial]")
            dumper.dump("hidden", hidden.clone(), dims="t[cp:zigzag] h # tp:replicated")
        dumper.step()


class Model(nn.Module):
    def __init__(self, dtype, wrong):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.model = nn.Module()
        self.model.layers = layers
        self.model.forward = lambda hidden: layers[1](layers[0](hidden))
        if wrong is not None:
            layers[wrong][1].forward = lambda hidden: 1.2 * torch.tanh(hidden)
        self.to(dtype)

    def forward(self, hidden):
        return self.model(hidden)


def hooked(folder, name, dtype, wrong=None):
    model = Model(dtype, wrong)
    dumper = dumper_of(folder, name, non_intrusive_mode="all", enable_model_value=True, enable_model_grad=True)
    dumper.register_non_intrusive_dumper(model)
    model(torch.randn(TOKENS, WIDTH).to(dtype)).square().sum().backward()
    dumper.dump_model(model)


def passes(folder, name, dtype, wrong=None):
    model = Model(dtype, wrong)
    load("tensor_dump_forward_hook").register_forward_hook_for_model(model, str(folder / name), None, 1, 0, 0)
    with torch.no_grad():
        for _ in range(2):
            model(torch.randn(TOKENS, WIDTH).to(dtype))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for write, sizes in (annotated, {"tp": 2, "cp": 2}), (hooked, {}), (passes, {}):
            folder = Path(scratch, write.__name__)
            write(folder, "golden", torch.float32)
            write(folder, "healthy", torch.bfloat16, **sizes)
            write(folder, "faulty", torch.bfloat16, **sizes, wrong=1)
        shutil.make_archive(HERE / "dumps", "xztar", scratch, owner="root", group="root")  # the names are long
