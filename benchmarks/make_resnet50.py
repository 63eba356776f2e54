"""Write a pair shaped as ResNet-50: a device's float16 dump in hardware layouts, its rules, and a float32 golden.

The values are random, and the target's are the golden's, rounded. Only sizes, layouts and edges are a real model's.
"""

from pathlib import Path

import numpy as np

from tests.ascend.graphs import Model, laid, output, write_golden

BATCH = 5


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.model, self._golden = Model(folder / "target", "resnet50"), folder / "golden"
        self._random, self._dumped = np.random.default_rng(0), {}

    def op(self, name, kind, inputs, shape, layout="NC1HWC0", originals=None) -> str:
        values = self._random.standard_normal(shape, np.float32)
        origin = originals[-1] if originals else name
        write_golden(self._golden, {origin: values})
        self._dumped[name] = laid(values, layout)
        rule = output(origin, 0, "NCHW" if len(shape) == 4 else "ND", shape)
        dump, fed = None if kind == "Const" else self._dumped[name], [self._dumped[edge] for edge in inputs]
        self.model.add(name, kind, [f"{edge}:0" for edge in inputs], [rule], originals=originals, dump=dump, fed=fed)
        return name

    def convolution(self, name, source, channels, kernel, size, relu=True) -> str:
        shape = BATCH, channels, size, size
        weights = self.op(
            f"{name}_w", "Const", [], (channels, self._dumped[source].logical[1], kernel, kernel), "FRACTAL_Z"
        )
        convolved, gain = (
            self.op(name, "Conv2D", [source, weights], shape),
            self.op(f"{name}_g", "Const", [], (channels,), "ND"),
        )
        originals = [f"{name}_bn", f"{name}_scale"]
        fused = self.op("".join(originals), "BNInferenceD", [convolved, gain], shape, originals=originals)
        return self.op(f"{name}_relu", "Relu", [fused], shape) if relu else fused


def write_pair(folder: Path) -> None:
    writer = _Writer(folder)
    x = writer.convolution("conv1", writer.op("image", "Data", [], (BATCH, 3, 224, 224)), 64, 7, 112)
    x = writer.op("pool1", "MaxPool", [x], (BATCH, 64, 56, 56))
    for stage, blocks in enumerate((3, 4, 6, 3)):
        width, size = 64 << stage, 56 >> stage
        for block in range(blocks):
            name, shape = f"res{stage + 2}_{block}", (BATCH, 4 * width, size, size)
            shortcut = x if block else writer.convolution(f"{name}_down", x, 4 * width, 1, size, relu=False)
            x = writer.convolution(f"{name}_b", writer.convolution(f"{name}_a", x, width, 1, size), width, 3, size)
            x = writer.op(
                f"{name}_add", "Add", [writer.convolution(f"{name}_c", x, 4 * width, 1, size, False), shortcut], shape
            )
            x = writer.op(f"{name}_relu", "Relu", [x], shape)
    x = writer.op("pool5", "ReduceMeanD", [x], (BATCH, 2048), "FRACTAL_NZ")
    x = writer.op(
        "fc", "MatMulV2", [x, writer.op("fc_w", "Const", [], (2048, 1000), "FRACTAL_NZ")], (BATCH, 1000), "FRACTAL_NZ"
    )
    writer.op("prob", "SoftmaxV2", [x], (BATCH, 1000), "ND")
    writer.model.rules(folder / "fusion.json")
