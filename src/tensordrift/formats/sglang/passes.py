"""What --debug-tensor-dump-output-folder writes: a file a forward pass, with the outputs of the innermost modules."""

from dataclasses import replace

from tensordrift.errors import UnreadableError
from tensordrift.formats import torch_save
from tensordrift.formats.records import Op, Trace
from tensordrift.formats.sglang.calls import type_of
from tensordrift.vocabulary import Phase, Role

_BATCH = ".forward_batch_info."


def read_pass(path: str) -> Trace:
    """The model's inputs are saved last, when it has returned."""
    saved = torch_save.load(path)
    if not isinstance(saved.root, dict):
        raise UnreadableError(f"{path}: not a pass of SGLang: it does not hold tensors by their modules' names")
    ops = [_op(str(name), replace(saved, root=value)) for name, value in saved.root.items()]
    return Trace(sorted(ops, key=lambda op: _BATCH not in op.name), ordered=True)


def _op(name: str, saved: torch_save.Saved) -> Op:
    """Each is named and placed as in a loose file, so that it pairs with one."""
    role = Role.INPUT if _BATCH in name else Role.OUTPUT
    tensors = [entry.as_tensor(f"{name}.{entry.key}".removesuffix("."), entry.key, role) for entry in saved.entries()]
    return Op(name, name, tensors, type_of(name), Phase.FORWARD)
