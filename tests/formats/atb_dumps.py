"""A writer of ATB dumps, which only an Ascend device can make, and a small model to dump."""

import csv

import numpy as np

from tests.dumps import normal

CODES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "int64": 9, "bool": 12, "bfloat16": 27}
_WORDS = {"float32": "float", "bfloat16": "bf16"}
_HEADER = (
    "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,"
    "Max,Min,Mean,Norm,Tensor Path"
)


def write_bin(path, array, *, pointer=None, dtype=None, layout=2, dims=None):
    content = b"" if pointer else array.tobytes()
    lines = [
        *("$Version=1.0", f"$Object.Count={int(not pointer)}", f"$Object.Length={len(content)}", f"format={layout}"),
        f"dtype={CODES[array.dtype.name] if dtype is None else dtype}",
        f"dims={','.join(map(str, dims or array.shape))}",
        f"data={pointer}" if pointer else f"$Object.data=0,{len(content)}",
        "$End=1\n",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(lines).encode() + content)
    return path


def model(dtype, *, wrong=None, seed=0):
    """Each op's inputs and outputs, by its folder. `wrong` is the layer whose activation is scaled."""

    def rounded(array):
        return array.astype(dtype).astype(np.float32)

    ids, table = np.random.default_rng(seed).integers(0, 40, 12), rounded(normal(40, 16))
    hidden = table[ids]
    ops = {"0_WordEmbedding": ([ids, table], [hidden])}
    for n in (1, 2, 10):
        layer, weight = f"{n}_Decoder_layer", rounded(normal(16, 16, seed=n) / 4)
        product = rounded(hidden @ weight)
        active = rounded(np.maximum(product, 0) * (1.3 if n == wrong else 1))
        total = rounded(hidden + active)
        kernel = f"0_Add{'BF16' if np.dtype(dtype).itemsize == 2 else 'F32'}Kernel"
        ops[layer] = [hidden, weight], [total]
        ops[f"{layer}/0_Mlp"] = [hidden, weight], [active]
        ops[f"{layer}/0_Mlp/0_LinearOperation"] = [hidden, weight], [product]
        ops[f"{layer}/0_Mlp/1_ActivationOperation"] = [product], [active]
        ops[f"{layer}/1_ElewiseOperation"] = ops[f"{layer}/1_ElewiseOperation/{kernel}"] = [hidden, active], [total]
        hidden = total
    cast = {}
    return {
        op: [[cast.setdefault(id(a), a if a is ids else a.astype(dtype)) for a in side] for side in sides]
        for op, sides in ops.items()
    }


def write_round(root, ops, *, task="tensor", filter_level=1, process="0_4242", number=0):
    """Gives the round's folder. With a filter, a tensor that its layer has saved already is only pointed to."""
    folder, saved, rows = root / "atb_dump_data/data" / process / str(number), {}, []
    folder.mkdir(parents=True)
    for op, sides in ops.items():
        ids, names = zip(*(part.split("_", 1) for part in op.split("/")), strict=True)
        for (side, short), arrays in zip((("before", "in"), ("after", "out")), sides, strict=True):
            for index, array in enumerate(arrays):
                name, wide = f"{short}tensor{index}.bin", array.astype(np.float64)
                numbers, path = [f"{x:.6g}" for x in (wide.max(), wide.min(), wide.mean(), np.linalg.norm(wide))], "N/A"
                if task == "tensor":
                    pointer = saved.get((ids[0], id(array))) if filter_level else None
                    saved.setdefault((ids[0], id(array)), "_".join((*ids, name)))
                    pointer = name if filter_level == 2 and op.endswith("Kernel") else pointer
                    written = write_bin(folder / op / side / name, array, pointer=pointer)
                    numbers, path = ["N/A"] * 4, f"/home/someone/{written.relative_to(root)}"
                place = process, number, "/".join(names), names[-1], "_".join(ids), f"{short}put", index
                kind = _WORDS.get(array.dtype.name, array.dtype.name), "nd", "x".join(map(str, array.shape))
                rows.append([*place, *kind, *numbers, path])
    with open(folder / "statistic.csv", "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([_HEADER.split(","), *rows])
    return folder
