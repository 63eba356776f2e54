"""Writers of checkpoints, so that tests and benchmarks need no framework."""

import json
import pickle
import struct
from collections import defaultdict
from typing import NamedTuple

import numpy as np

_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float64": "F64"}
_CODES |= {"int64": "I64", "int8": "I8", "uint16": "U16", "bool": "BOOL"}
_STORED_AS = {"bfloat16": np.uint16, "float8_e4m3fn": np.int8}


class Record:
    def __init__(self, **fields):
        vars(self).update(fields)


class Metadata(Record):
    pass


class LocalTensorMetadata(Record):
    pass


class LocalTensorIndex(Record):
    pass


class Box(NamedTuple):
    """What one rank saves of a key."""

    values: np.ndarray
    corner: tuple
    whole: tuple
    replica: int | None = None


def write_safetensors(path, arrays, **metadata):
    header, at = {"__metadata__": metadata}, 0
    for name, array in arrays.items():
        header[name] = {
            "dtype": _CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [at, at + array.nbytes],
        }
        at += array.nbytes
    encoded = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        file.writelines(array.tobytes() for array in arrays.values())
    return path


def write_indexed(folder, *shards):
    places = {}
    for number, arrays in enumerate(shards, 1):
        places |= dict.fromkeys(arrays, write_safetensors(folder / f"model-{number}.safetensors", arrays).name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def write_pdparams(path, arrays, protocol=4):
    stored = {name: array.view(_STORED_AS.get(array.dtype.name, array.dtype)) for name, array in arrays.items()}
    with path.open("wb") as file:
        pickle.dump(stored | {"StructuredToParameterName@@": {name: name for name in arrays}}, file, protocol)
    return path


def sharded(arrays, axis=0, ranks=2):
    """For each rank, its box of every array."""
    boxes = [{} for _ in range(ranks)]
    for name, array in arrays.items():
        corner = [0] * array.ndim
        for own, part in zip(boxes, np.array_split(array, ranks, axis), strict=True):
            own[name] = Box(part, tuple(corner), array.shape)
            corner[axis] += part.shape[axis]
    return boxes


def write_flex(folder, ranks, version=0):
    """A Paddle FlexCheckpoint. As Paddle does, it keeps metadata that is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    listed, files = defaultdict(list), {}
    for rank, boxes in enumerate(ranks):
        file = write_pdparams(folder / f"{rank}_{version}.distcp", {n: b.values for n, b in boxes.items()}).name
        for name, (values, corner, whole, replica) in boxes.items():
            place = {
                "global_offset": corner,
                "local_shape": values.shape,
                "is_flattened": False,
                "flattened_range": None,
            }
            listed[name].append(LocalTensorMetadata(**place, global_shape=whole, dtype=values.dtype.name))
            files[LocalTensorIndex(**place, tensor_key=name, replica_id=replica)] = file
    content = pickle.dumps(Metadata(state_dict_metadata=dict(listed), storage_metadata=files, flat_mapping={}), 3)
    if not (path := folder / f"{version}.metadata").exists():
        path.write_bytes(
            content.replace(f"c{__name__}\n".encode(), b"cpaddle.distributed.flex_checkpoint.dcp.metadata\n")
        )
    return folder
