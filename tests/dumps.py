"""Writers of the formats that we read, so that tests need neither torch nor msprobe."""

import json
import pickle
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np

from tensordrift.tensors.regions import MemoryRegion
from tensordrift.tensors.views import stored

BF16 = ml_dtypes.bfloat16
SAMPLES = Path(__file__).parent / "samples"
_STORAGES = {
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float64": "Double",
    "int64": "Long",
    "bool": "Bool",
}


def unpack_sample(name, folder):
    with tarfile.open(SAMPLES / name / "dumps.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian's Python 3.11.2 has none
        archive.extractall(folder)
    return folder


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def view_of(array):
    array = np.asarray(array)
    return stored(MemoryRegion("memory", array.tobytes()), array.dtype.name, array.shape)


def write_npy(folder, arrays):
    for name, array in arrays.items():
        path = folder / f"{name}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    return folder


def plain(value):
    """The opcodes that push a plain value."""
    return pickle.dumps(value, 2)[2:-1]


def call(name, *arguments):
    """The opcodes of a call to a global, with arguments that are opcodes already."""
    return _global(name) + b"(" + b"".join(arguments) + b"tR"


def dictionary(**items):
    return b"}(" + b"".join(plain(key) + value for key, value in items.items()) + b"u"


def tensor(array, key="0", *, offset=0, shape=None, strides=None, rebuild="torch._utils._rebuild_tensor_v2"):
    """The opcodes of a tensor over the storage `array`."""
    shape = array.shape if shape is None else shape
    strides = tuple(int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))) if strides is None else strides
    kind = _global(f"torch.{_STORAGES[array.dtype.name]}Storage")
    storage = b"(" + plain("storage") + kind + plain(key) + plain("cpu") + plain(array.size) + b"tQ"
    return call(rebuild, storage, plain(offset), plain(shape), plain(strides), plain(False), plain({}))


def write_pt(path, array=None, *, opcodes=None, storages=None, byteorder="little", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02" + (opcodes or tensor(array)) + b".")
        archive.writestr("archive/byteorder", byteorder)
        for key, storage in ({"0": array} if storages is None else storages).items():
            archive.writestr(f"archive/data/{key}", storage.tobytes())
    return path


def write_safetensors(path, arrays):
    codes, header, data = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "int64": "I64"}, {}, b""
    for name, array in arrays.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": codes[array.dtype.name], "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    return path


def write_msprobe(folder, ops, *, mode="tensor", parents=None, mindspore=False):
    """One rank's folder. `ops` maps names to records, whose arrays and numbers become leaves."""
    (folder / "dump_tensor_data").mkdir(parents=True)

    def leaf(value, name):
        if isinstance(value, list):
            return [leaf(item, f"{name}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            return value if "type" in value else {key: leaf(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, np.ndarray):
            return _tensor_leaf(folder, value, name, mode, mindspore)
        return None if value is None else {"type": type(value).__name__, "value": value}

    def record(op, sections):
        if ".parameters_grad" in op:
            return {name: [leaf(array, f"{op}.{name}")] for name, array in sections.items()}
        slots = {"input_args": "input", "input_kwargs": "kwargs"}
        return {key: leaf(value, f"{op}.{slots.get(key, key)}") for key, value in sections.items()}

    header = {"task": "tensor" if mode == "tensor" else "statistics", "level": "mix"}
    header["framework"] = "mindspore" if mindspore else "pytorch"
    (folder / "dump.json").write_text(json.dumps(header | {"data": {op: record(op, ops[op]) for op in ops}}))
    (folder / "construct.json").write_text(json.dumps(parents or {}))
    return folder


def forward(inputs, output, **parameters):
    return {"input_args": list(inputs), "input_kwargs": {}, "parameters": parameters, "output": [output]}


def _tensor_leaf(folder, array, name, mode, mindspore):
    wide = array.astype(np.float64)
    leaf = {"type": "torch.Tensor", "dtype": f"torch.{array.dtype.name}", "shape": array.shape}
    with np.errstate(all="ignore"):
        rounded = [float(np.array(value).astype(array.dtype)) for value in (wide.mean(), np.linalg.norm(wide))]
    leaf |= dict(zip(("Max", "Min", "Mean", "Norm"), (wide.max(), wide.min(), *rounded), strict=True))
    if mindspore:
        leaf |= {"type": "mindspore.Tensor", "dtype": array.dtype.name.title().replace("Bf", "BF")}
    if mode == "md5":
        leaf["md5"] = f"{zlib.crc32(array.tobytes()):08x}"
    elif mode == "tensor" and mindspore:
        leaf["data_name"] = f"{name}.npy"
        np.save(folder / "dump_tensor_data" / leaf["data_name"], array.astype("f4") if array.dtype == BF16 else array)
    elif mode == "tensor":
        leaf["data_name"] = write_pt(folder / "dump_tensor_data" / f"{name}.pt", array).name
    return leaf


def _global(name):
    module, _, attribute = name.rpartition(".")
    return f"c{module}\n{attribute}\n".encode()


def rows_of(result):
    """A result's rows by name."""
    return {row.name: row for row in result.tensors.itertuples()}
