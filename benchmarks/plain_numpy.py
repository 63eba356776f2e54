"""A plain whole-array NumPy version of `compare` and `convert`, in one process, as a yardstick.

It uses our parsers for the headers and the rules, which take a small share of its time.
`python -m benchmarks.plain_numpy compare TARGET GOLDEN RULES`, or `convert TARGET OUT`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tensordrift.formats.ascend.container import Payload, read_container
from tensordrift.pairing.fusion.graph import Edge
from tensordrift.pairing.fusion.rule_files import read_rules


def unpacked(payload: Payload) -> np.ndarray:
    count, shape = np.prod(payload.shape), payload.logical
    x = np.fromfile(payload.region.path, payload.dtype, count, offset=payload.region.start).reshape(payload.shape)
    if payload.layout == "NC1HWC0":
        x = x.transpose(0, 1, 4, 2, 3).reshape(shape[0], -1, *shape[2:])
    elif payload.layout == "FRACTAL_Z":
        x = (
            x.reshape(-1, *shape[2:], x.shape[1] * 16, 16)
            .transpose(3, 0, 4, 1, 2)
            .reshape(x.shape[1] * 16, -1, *shape[2:])
        )
    elif payload.layout == "FRACTAL_NZ":
        x = x.transpose(1, 2, 0, 3).reshape(x.shape[1] * 16, -1)
    return np.ascontiguousarray(x[tuple(map(slice, shape))])


def tensors(target: Path) -> Iterator[tuple[Path, str, int, np.ndarray]]:
    for path in sorted(target.iterdir()):
        file = read_container(str(path))
        for role, payloads in (("input", file.inputs), ("output", file.outputs)):
            yield from ((path, role, number, unpacked(payload)) for number, payload in enumerate(payloads))


def ten_metrics(a: np.ndarray, b: np.ndarray) -> list[object]:
    a, b = a.astype(np.float32).ravel(), b.ravel()
    error, relative = np.abs(a - b), np.abs(np.divide(a, b, out=np.ones_like(a), where=b != 0) - 1)
    p, q = (np.maximum((x - x.min()) / (x.max() - x.min()), 2.0**-23) for x in (a, b))
    p, q = p / p.sum(), q / q.sum()
    spreads = [(x.mean(dtype=np.float64), x.std(dtype=np.float64)) for x in (a, b)]
    norms = np.linalg.norm(a), np.linalg.norm(b), np.linalg.norm(error)
    return [
        *(a @ b / norms[0] / norms[1], error.max(), relative.sum(), norms[2] / norms[1], np.sum(p * np.log(p / q))),
        *(spreads, error.mean(), norms[2] / np.sqrt(a.size), relative.max(), relative.mean()),
    ]


def compare(target: Path, golden: Path, rules: Path) -> None:
    graph, goldens = read_rules(str(rules)), {path.name.split(".")[0]: path for path in golden.iterdir()}
    for path, role, number, values in tensors(target):
        node = graph.by_name[path.name.split(".")[1]]
        origin = graph.source(node.inputs[number] if role == "input" else Edge(node.name, number)).origin
        print(node.name, role, number, *ten_metrics(values, np.load(goldens[origin.op])))


def convert(target: Path, out: Path) -> None:
    out.mkdir()
    for path, role, number, values in tensors(target):
        np.save(out / f"{path.name}.{role}.{number}.npy", values)


if __name__ == "__main__":
    {"compare": compare, "convert": convert}[sys.argv[1]](*map(Path, sys.argv[2:]))
