"""Writers of Ascend dumps and rule files. They share no code with the reader: layouts follow the index formulas."""

import json
import math
import struct
from dataclasses import dataclass, field

import numpy as np

DTYPES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int32": 7, "int64": 8, "bool": 11, "float64": 12}
DTYPES |= {"complex64": 16, "bfloat16": 27, "float8_e5m2": 34, "float8_e4m3fn": 35}
LAYOUTS = {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "FRACTAL_Z_C04": 13, "HWCN": 16}
LAYOUTS |= {"FRACTAL_NZ": 29, "NCDHW": 30, "NDC1HWC0": 32}
TIME = 1_718_000_000_000_000


def up(size, block):
    return -(-size // block)


def pack(x, layout, groups=1, fill=77):
    """`x` is NCHW, NCDHW or a stack of matrices. Padding is not zero, as on a device."""
    c0, at = 32 if x.itemsize == 1 else 16, np.indices(x.shape, sparse=True)
    if layout in ("NC1HWC0", "NDC1HWC0"):
        (n, c, *d, h, w), (size_n, size_c, *depth, size_h, size_w) = at, x.shape
        shape, index = (size_n, *depth, up(size_c, c0), size_h, size_w, c0), (n, *d, c // c0, h, w, c % c0)
    elif layout == "FRACTAL_NZ":
        *batch, m, k = at
        shape = (*x.shape[:-2], up(x.shape[-1], c0), up(x.shape[-2], 16), 16, c0)
        index = (*batch, k // c0, m // 16, m % 16, k % c0)
    elif layout == "FRACTAL_Z":
        (n, c, h, w), (size_n, size_c, size_h, size_w) = at, x.shape
        each = size_n // groups
        share = min(groups, math.lcm(math.lcm(size_c, c0) // size_c, math.lcm(each, 16) // each))
        c1, group = up(share * size_c, c0), n // each
        c, n = group % share * size_c + c, group % share * each + n % each
        shape = (up(groups, share) * c1 * size_h * size_w, up(share * each, 16), 16, c0)
        index = (((group // share * c1 + c // c0) * size_h + h) * size_w + w, n // 16, n % 16, c % c0)
    else:
        return x.transpose(["NCHW".index(axis) for axis in layout]) if layout in ("NHWC", "HWCN") else x
    packed = np.full(shape, fill, x.dtype)
    packed[index] = x
    return packed


@dataclass
class Dumped:
    """A tensor as a header describes it."""

    stored: np.ndarray
    layout: str = "ND"
    logical: tuple = ()
    groups: int = 0
    code: int | None = None
    shape: tuple | None = None


def laid(x, layout="NC1HWC0", dtype=np.float16, groups=1, order=None):
    """`order` is that of the logical shape in the header."""
    logical = x.shape if order is None else pack(x, order).shape
    return Dumped(pack(x.astype(dtype), layout, groups), layout, logical, groups)


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(int(value)) if value else b""


def _entry(tensor, size, shift):
    shape = tensor.stored.shape if tensor.shape is None else tensor.shape
    shapes = [_field(1, b"".join(map(_varint, sizes))) for sizes in (shape, tensor.logical)]
    fields = {1: DTYPES[tensor.stored.dtype.name] if tensor.code is None else tensor.code, 2: LAYOUTS[tensor.layout]}
    fields |= {3: shapes[0], 5 + shift: size, 6 + shift: shapes[1], 7 + shift: tensor.groups, 8 + shift: 1 << 40}
    return b"".join(_field(*item) for item in fields.items())


def container(outputs, inputs=(), attribute=None, op_name=""):
    header, payloads = _field(1, b"2.0") + _field(6, op_name.encode()), []
    for number, shift, tensors in ((4, 0, inputs), (3, 1, outputs)):
        for tensor in (Dumped(tensor) if isinstance(tensor, np.ndarray) else tensor for tensor in tensors):
            payloads.append(tensor.stored.tobytes() + bytes(-tensor.stored.nbytes % 32))
            header += _field(number, _entry(tensor, len(payloads[-1]), shift))
    if attribute is not None:
        text = attribute if isinstance(attribute, str) else json.dumps(attribute)
        header += _field(7, _field(1, b"tag") + _field(2, text.encode()))
    return b"".join([struct.pack("<Q", len(header)), header, *payloads])


def tlv_container(output):
    items = b"".join(
        struct.pack(f"<II{len(sizes)}Q", tag, 8 * len(sizes), *sizes)
        for tag, sizes in enumerate([output.stored.shape, output.logical])
    )
    entry = struct.pack("<6i3QI", 1, LAYOUTS[output.layout], 0, 0, 0, 0, 0, 0, output.stored.nbytes, len(items)) + items
    header = b"ZZZZ" + struct.pack("<4I", 1, 5, len(entry) + 4, 1) + entry
    return struct.pack("<Q", len(header)) + header + output.stored.tobytes()


def file_name(name):
    return name.replace("/", "_").replace(".", "_")


def write_op(folder, name, outputs, inputs=(), *, kind="Kernel", task=1, time=None, suffix="", attribute=None):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kind}.{file_name(name)}.{task}.5.{TIME + (task if time is None else time)}{suffix}"
    path.write_bytes(container(outputs, inputs, attribute, name))
    return path


def write_golden(folder, arrays):
    """A key is an op's name, or its name and the number of its output."""
    folder.mkdir(parents=True, exist_ok=True)
    for key, array in arrays.items():
        name, number = (key, 0) if isinstance(key, str) else key
        np.save(folder / f"{name.replace('/', '_')}.{number}.{TIME}.npy", array)
    return folder


def overflow_record(task, status=32):
    return np.frombuffer(struct.pack("<4s5I11Q", b"ZZZZ", 0, 1, 1, 0, 88, 1, 5, task, *[0] * 7, status), np.uint8)


def _attributes(values):
    def tagged(value):
        if isinstance(value, list | tuple):
            return {"list": {"s" if isinstance(value[0], str) else "i": list(value)} if value else {}}
        return {{str: "s", int: "i", bool: "b"}[type(value)]: value}

    return [{"key": key, "value": tagged(value)} for key, value in values.items() if value is not None]


def output(origin=None, number=None, layout="NCHW", shape=None, dtype="DT_FLOAT16"):
    names = {"_datadump_origin_name": origin, "_datadump_origin_output_index": number}
    return {"dtype": dtype, "attr": _attributes(names | {"origin_format": layout, "origin_shape": shape})}


@dataclass
class Model:
    """A rule file, and the dump that goes with it."""

    folder: object
    name: str = "model"
    ops: list = field(default_factory=list)
    files: dict = field(default_factory=dict)

    def add(self, name, kind, inputs=(), outputs=None, *, originals=None, multiop=None, l1=None, dump=None, fed=()):
        flags = {"_datadump_is_multiop": multiop, "_L1_fusion_sub_graph_no": l1}
        op = {
            "name": name,
            "type": kind,
            "id": len(self.ops),
            "output_desc": [output()] if outputs is None else outputs,
        }
        op["input"] = [edge if edge[-1].isdigit() and edge[-2] in ":-" else f"{edge}:0" for edge in inputs]
        self.ops.append(op | {"attr": _attributes({"_datadump_original_op_names": originals, **flags})})
        if dump is not None:
            dumped = dump if isinstance(dump, list) else [dump]
            self.files[name] = write_op(self.folder, name, dumped, fed, kind=kind, task=len(self.ops))
        return self

    def rules(self, path=None):
        path = path or self.folder.with_name(f"{self.folder.name}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"graph": [{"name": self.name, "op": self.ops}]}))
        return path
