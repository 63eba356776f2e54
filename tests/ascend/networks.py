"""Two small networks, computed in NumPy and stored as a device would: a float16 one, and an int8 one."""

import numpy as np

from tests.ascend.graphs import Model, laid, output, write_golden
from tests.dumps import normal

SHAPE = (2, 20, 6, 5)
IMAGE = normal(*SHAPE)
WEIGHTS = [normal(20, 20, 1, 1, seed=seed) / 4.5 for seed in (1, 2)]


def convolve(x, weights):
    return np.einsum("nchw,kc->nkhw", x.astype("f4"), weights[:, :, 0, 0].astype("f4"))


def relu(x):
    return np.maximum(x, 0)


def half(x):
    return x.astype("f2").astype("f4")


def framework(folder, **changes):
    conv1 = convolve(IMAGE, WEIGHTS[0])
    conv2 = convolve(relu(conv1), WEIGHTS[1])
    arrays = {
        "image": IMAGE,
        "w": WEIGHTS[0],
        "net/conv.1": conv1,
        "relu1": relu(conv1),
        "conv2": conv2,
        "relu2": relu(conv2),
    }
    return write_golden(folder, {name: array for name, array in (arrays | changes).items() if array is not None})


def compiled(folder, *, gain=1.0, fused=True, name="model"):
    """image -> Cast -> TransData -> conv.1 + relu1 -> conv2 -> relu2. `gain` scales the first convolution."""
    conv1 = convolve(half(IMAGE), half(WEIGHTS[0])) * gain
    relu1 = half(relu(conv1))
    conv2, full = half(convolve(relu1, half(WEIGHTS[1]))), [output(shape=SHAPE)]
    image, cast, packed = laid(IMAGE, "NCHW", "f4"), laid(IMAGE, "NCHW"), laid(IMAGE)
    model = Model(folder, name).add("image", "Data", [], full, dump=image)
    model.add("cast", "Cast", ["image"], full, originals=[], dump=cast, fed=[image])
    model.add("trans", "TransData", ["cast", "image:-1"], full, originals=[], dump=packed, fed=[cast])
    model.add("w", "Const", [], [output(shape=WEIGHTS[0].shape)]).add("folded", "Const", originals=[])
    fed = [packed, laid(WEIGHTS[0], "FRACTAL_Z")]
    if fused:
        rule, originals = [output("relu1", 0, shape=SHAPE)], ["net/conv.1", "relu1"]
        model.add(first := "conv1relu1", "Conv2D", ["trans", "w"], rule, originals=originals, dump=laid(relu1), fed=fed)
    else:
        model.add("net/conv.1", "Conv2D", ["trans", "w"], full, dump=laid(conv1), fed=fed)
        model.add(
            first := "act", "Relu", ["net/conv.1:0"], full, originals=["relu1"], dump=laid(relu1, "NHWC", order="NCHW")
        )
    fed = [laid(relu1), laid(WEIGHTS[1], "FRACTAL_Z")]
    model.add("conv2", "Conv2D", [first, "folded"], full, dump=laid(conv2), fed=fed)
    model.add("relu2", "Relu", ["conv2"], full, dump=laid(relu(conv2)), fed=[laid(conv2)])
    return model.add("out", "NetOutput", ["relu2"], [], originals=[])


def _codes(x):
    scale = float(np.abs(x).max()) / 127
    return np.round(x / scale), scale


def quantised_values(faulty=None):
    """Every tensor of the int8 network, and the scale of the second quantiser. `faulty` loses four channels."""
    values = {}

    def keep(name, x):
        values[name] = x * (np.arange(20) < 16)[:, None, None] if name == faulty else x
        return values[name]

    x = keep("image", IMAGE)
    for name, weights, act in (("net/conv.1", WEIGHTS[0], "relu1"), ("conv2", WEIGHTS[1], "relu2")):
        (codes, scale), (weight_codes, weight_scale) = _codes(x), _codes(weights)
        sums = keep(name, convolve(keep(f"{name}_quant_layer", codes), weight_codes))
        x = keep(act, relu(keep(f"{name}_dequant_layer", sums * np.float32(scale * weight_scale))))
    return values, scale


def quantised(folder, faulty=None):
    """One quant, conv and dequant stand alone; the others are fused into their neighbours."""
    values, _ = quantised_values(faulty)
    conv, dtypes = "net/conv.1", {"DT_INT8": "i1", "DT_INT32": "i4", "DT_FLOAT16": "f2"}
    ops = [
        ("image", "Data", "DT_FLOAT16", None),
        (f"{conv}_quant_layer", "AscendQuant", "DT_INT8", None),
        (conv, "Conv2D", "DT_INT32", None),
        (f"{conv}_dequant_layer", "AscendDequant", "DT_FLOAT16", None),
        ("relu1conv2_quant_layer", "Relu", "DT_INT8", ["relu1", "conv2_quant_layer"]),
        ("conv2relu2", "Conv2D", "DT_FLOAT16", ["conv2", "conv2_dequant_layer", "relu2"]),
    ]
    model, edges, fed = Model(folder), [], []
    for name, kind, dtype, originals in ops:
        origin = originals[-1] if originals else name
        dump = laid(values[origin], dtype=dtypes[dtype])
        model.add(
            name, kind, edges, [output(origin, 0, shape=SHAPE, dtype=dtype)], originals=originals, dump=dump, fed=fed
        )
        edges, fed = [f"{name}:0"], [dump]
    return model


def quant_rules(path):
    model, before = Model(path).add("image", "Data", outputs=[]), "image"
    for conv, act in (("net/conv.1", "relu1"), ("conv2", "relu2")):
        steps = [
            (f"{conv}_quant_layer", "AscendQuant", before),
            (conv, "Conv2D", None),
            (f"{conv}_dequant_layer", "AscendDequant", conv),
        ]
        for name, kind, origin in steps:
            model.add(name, kind, [f"{before}:0"], [output(origin, 0, None, dtype="")], originals=[conv], multiop=True)
            before = name
        model.add(before := act, "Relu", [f"{conv}_dequant_layer"], [])
    return model.rules(path)
