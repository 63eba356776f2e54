"""The nodes of ONNX and of ONNX Runtime, by their attributes and their opset's defaults, in the families' formulas."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tensordrift.ops import activations, elementwise, moves, products, reductions
from tensordrift.ops.activations import SQUASHES
from tensordrift.ops.attention import Attention
from tensordrift.ops.calls import Call, require
from tensordrift.ops.computations import Computation
from tensordrift.ops.convolutions import Convolution
from tensordrift.ops.elementwise import Elementwise
from tensordrift.ops.formula import Formula, Offer
from tensordrift.ops.moves import Move, listed
from tensordrift.ops.norms import Norm, Over
from tensordrift.ops.pooling import Pooling
from tensordrift.ops.products import Product
from tensordrift.ops.rounded import Values
from tensordrift.ops.softmax import Softmax
from tensordrift.ops.spec import OpSpec, Trait
from tensordrift.tensors.transforms import normal_axis, reshape

QUANTISER = "quantiser"  # a family, and its formula's name

_Ints = tuple[int, ...]


def _integer(call: Call, name: str, default: int | None = None) -> int:
    return call.integers(name, 1, default)[0]


def _gemm(call: Call) -> Iterator[Formula]:
    left, right = "km" if call.get("transA") else "...k", "nk" if call.get("transB") else "kn"
    equation = f"{left},{right}->{'mn' if call.get('transA') else '...n'}"
    yield Product(equation, alpha=call.number("alpha", 1), beta=call.number("beta", 1))


def _einsum(call: Call) -> Iterator[Formula]:
    require(len(call.tensors) == 2)
    return products.einsum(call)


def _windows(call: Call, taps: _Ints, is_transposed: bool = False) -> tuple[_Ints, _Ints, _Ints]:
    """Return the strides, the dilations, and the padding before all axes and then after them."""
    strides, apart = (call.integers(name, len(taps), 1) for name in ("strides", "dilations"))
    how, sizes = call.setting("auto_pad", "NOTSET"), (call.tensor("input").shape[2:], call.result.shape[2:])
    if not (str(how).startswith("SAME") or call.has("output_shape")):
        return strides, apart, call.integers("pads", 2 * len(taps), 0)
    large, small = np.array(sizes[:: -1 if is_transposed else 1])
    spans = (np.array(taps) - 1) * apart + 1 + call.integers("output_padding", len(taps), 0)
    total = (small - 1) * strides + spans - large
    require(total.min() >= 0)
    before = total // 2 if how == "SAME_UPPER" else total - total // 2
    return strides, apart, (*before.tolist(), *(total - before).tolist())


def _convolution(call: Call, is_transposed: bool = False) -> Iterator[Formula]:
    weight = call.tensor("weight").shape
    strides, apart, pads = _windows(call, taps := weight[2:], is_transposed)
    kinds = weight[1] == 1 and call.number("group", 1) > 1, max(taps) == 1
    yield Convolution(strides, pads[: len(taps)], apart, is_transposed, *kinds)


def _pooling(call: Call, is_max: bool) -> Iterator[Formula]:
    strides, apart, pads = _windows(call, taps := listed(call, "kernel_shape"))
    before, counts_padding = pads[: len(taps)], bool(call.get("count_include_pad"))
    # Runtimes differ in how much of a window that overhangs the padding they count.
    require(not counts_padding or (before == pads[len(taps) :] and not call.get("ceil_mode")))
    yield Pooling(is_max, len(taps), taps, strides, before, apart, counts_padding)


def _global_pooling(call: Call, is_max: bool) -> Iterator[Formula]:
    yield Pooling(is_max, len(call.tensor("input").shape) - 2)


@dataclass(frozen=True)
class _FlatSoftmax(Softmax):
    """Before opset 13, it is over its axis and all later ones."""

    def forward(self, call: Call) -> Sequence[Computation]:
        shape = (*call.result.shape[: self.axis], -1)
        flat = call.with_views(lambda view: reshape(view, shape))
        return super().forward(flat._replace(result=reshape(call.result, shape)))


def _softmax(call: Call, is_log: bool = False) -> Iterator[Formula]:
    is_old, shape = _integer(call, "opset") < 13, call.result.shape
    axis = normal_axis(_integer(call, "axis", 1 if is_old else -1), shape)
    yield (_FlatSoftmax if is_old and axis < len(shape) - 1 else Softmax)(axis, is_log)


def _layer_norm(call: Call, centred: bool = True) -> Iterator[Formula]:
    count = len(shape := call.result.shape) - normal_axis(_integer(call, "axis", -1), shape)
    yield Norm(Over.LAST, call.number("epsilon", 1e-5), count, centred)


def _skip_norm(call: Call, centred: bool = True) -> Iterator[Formula]:
    require(not call.has("skip_bias"))
    yield Norm(Over.LAST, call.number("epsilon", 1e-12), centred=centred, added="skip")


def _group_norm(call: Call) -> Iterator[Formula]:
    groups = _integer(call, "num_groups", call.tensor("input").shape[1])
    yield Norm(Over.GROUP, call.number("epsilon", 1e-5), groups)


def _batch_norm(call: Call) -> Iterator[Formula]:
    yield Norm(Over.BATCH if call.get("training_mode") else Over.RUNNING, call.number("epsilon", 1e-5))


def _attention(call: Call) -> Iterator[Formula]:
    require(not call.get("softcap") and not call.has("nonpad_kv_seqlen") and not call.has("past_key"))
    found = Attention(scale=call.setting("scale"), is_fused=False)
    if len(call.result.shape) == 3:
        found = replace(found, layout="BSH", heads=_integer(call, "q_num_heads"))
    yield replace(found, window=(found.window[0], 0)) if call.get("is_causal") else found


def _clip(call: Call) -> Iterator[Formula]:
    if _integer(call, "opset") < 11:
        yield replace(activations.HARDTANH, numbers=(call.number("min", -math.inf), call.number("max", math.inf)))
    else:
        yield Elementwise("clamp", elementwise.clamp, ("input", "min", "max"), 1)


def _gelu(call: Call) -> Iterator[Formula]:
    yield activations.GELU_TANH if call.get("approximate") == "tanh" else activations.GELU


def sigmoid(x: Values) -> Values:
    """ONNX Runtime adds an odd function to 1/2, so a result near 0 has the absolute error of one near 1."""
    return 0.5 + np.tanh(x / 2) / 2


def swish(x: Values, alpha: float) -> Values:
    return x * sigmoid(alpha * x)


def hard_sigmoid(x: Values, alpha: float, beta: float) -> Values:
    return activations.clipped(alpha * x + beta, 0, 1)


def elu(x: Values, alpha: float) -> Values:
    return np.where(x > 0, x, alpha * (np.exp(x) - 1))


def prelu(x: Values, slope: Values) -> Values:
    return np.where(x > 0, x, slope * x)


def biased_gelu(x: Values, bias: Values) -> Values:
    return activations.gelu(x + bias)


def biased_gelu_tanh(x: Values, bias: Values) -> Values:
    return activations.gelu_tanh(x if bias is None else x + bias)


def chosen(condition: Values, a: Values, b: Values) -> Values:
    return np.where(condition, a, b)


def _node(names: str, family: str, traits: Trait, formulas: Offer, signature: str = "input") -> OpSpec:
    """A name that begins with a dot is of ONNX Runtime's own domain."""
    whole = (f"com.microsoft{name}" if name[0] == "." else f"Onnx.{name}" for name in names.split())
    return OpSpec(family, traits, " ".join(whole), signature=signature, formulas=formulas)


def _alike(spec: OpSpec, names: str, signature: str = "") -> OpSpec:
    assert spec.formulas
    return _node(names, spec.family, spec.traits, spec.formulas, signature or spec.signature)


def _activation(
    names: str, traits: Trait, like: activations.Activation, function: Callable[..., Values], **defaults: float
) -> OpSpec:
    def recorded(call: Call) -> Iterator[Formula]:
        numbers = tuple(map(call.number, defaults, defaults.values()))
        yield replace(like, function=function, numbers=numbers, is_tunable=bool(numbers))

    return _node(names, "activation", traits, recorded)


def _plain(
    names: str, traits: Trait, label: str, function: Callable[..., Values], signature: str, least: int
) -> OpSpec:
    formula = Elementwise(label, function, tuple(signature.split()), least)
    return _node(names, "elementwise", traits, lambda _: [formula], signature)


def _reduction(names: str, traits: Trait, label: str, function: Callable[..., Values] | None = None) -> OpSpec:
    def recorded(call: Call) -> Iterator[Formula]:
        shape, axes = call.tensor("input").shape, listed(call, "axes")
        require(axes or not call.get("noop_with_empty_axes"))
        yield reductions.Reduction(
            label, tuple(sorted(normal_axis(axis, shape) for axis in axes or range(len(shape)))), function
        )

    return _node(names, "reduction", traits, recorded, "input axes")


def _move(names: str, family: str, label: str, moved: Values, signature: str = "input", axes: str = "") -> OpSpec:
    def recorded(call: Call) -> Iterator[Formula]:
        yield Move(label, moved, listed(call, axes) or (0,) * (axes == "axis"))

    return _node(names, family, Trait.NONE, recorded, signature)


_OF_TORCH = {
    name: spec for each in (activations, elementwise, products) for spec in each.SPECS for name in spec.names.split()
}
_AS_IN_TORCH = (
    "MatMul Add Sub Mul Div Pow Neg Sqrt Log Reciprocal Erf Exp Sin Cos Abs Relu HardSwish Mish Softplus Tanh"
)
_NONE, _KINKED, _AFFINE = Trait.NONE, Trait.KINKED, "input weight bias"
_RMS = partial(_layer_norm, centred=False)

SPECS = (
    *(_alike(_OF_TORCH[name.lower()], name) for name in _AS_IN_TORCH.split()),
    _node("Gemm", "product", _NONE, _gemm, _AFFINE),
    _node("Einsum", "product", _NONE, _einsum, "left right"),
    _node("Conv", "convolution", _NONE, _convolution, _AFFINE),
    _node("ConvTranspose", "convolution", _NONE, partial(_convolution, is_transposed=True), _AFFINE),
    _node("MaxPool", "pooling", _KINKED, partial(_pooling, is_max=True)),
    _node("AveragePool", "pooling", Trait.CANCELS, partial(_pooling, is_max=False)),
    _node("GlobalMaxPool", "pooling", _KINKED, partial(_global_pooling, is_max=True)),
    _node("GlobalAveragePool", "pooling", Trait.CANCELS, partial(_global_pooling, is_max=False)),
    _node("Softmax", "softmax", SQUASHES, _softmax),
    _node("LogSoftmax", "softmax", SQUASHES, partial(_softmax, is_log=True)),
    _node("LayerNormalization", "norm", _NONE, _layer_norm, _AFFINE),
    _node("RMSNormalization SimplifiedLayerNormalization", "norm", _NONE, _RMS, "input weight"),
    _node(".SkipLayerNormalization", "norm", _NONE, _skip_norm, "input skip weight bias skip_bias"),
    _node(
        ".SkipSimplifiedLayerNormalization",
        "norm",
        _NONE,
        partial(_skip_norm, centred=False),
        "input skip weight skip_bias",
    ),
    _node("GroupNormalization InstanceNormalization", "norm", _NONE, _group_norm, _AFFINE),
    _node("BatchNormalization", "norm", _NONE, _batch_norm, f"{_AFFINE} running_mean running_var"),
    _node(
        "Attention",
        "attention",
        Trait.ATTENDS,
        _attention,
        "query key value attn_mask past_key past_value nonpad_kv_seqlen",
    ),
    _node("Clip", "elementwise", _KINKED | Trait.SATURATES, _clip, "input min max"),
    _node("Gelu .Gelu", "activation", _NONE, _gelu),
    _activation("Sigmoid", SQUASHES, activations.SIGMOID, sigmoid),
    _activation("Swish", _NONE, activations.SILU, swish, alpha=1),
    _activation(".QuickGelu", _NONE, activations.QUICK_GELU, swish, alpha=1.702),
    _activation("HardSigmoid", SQUASHES | _KINKED, activations.HARDSIGMOID, hard_sigmoid, alpha=0.2, beta=0.5),
    _activation("LeakyRelu", _KINKED, activations.LEAKY_RELU, activations.leaky, alpha=0.01),
    _activation("Elu", _NONE, activations.ELU, elu, alpha=1),
    _plain("PRelu", _KINKED, "PReLU", prelu, "input slope", 2),
    _plain(".BiasGelu", _NONE, "the exact GELU", biased_gelu, "input bias", 2),
    _plain(".FastGelu", _NONE, "GELU's tanh form", biased_gelu_tanh, "input bias", 1),
    _plain("Where", _KINKED, "where", chosen, "condition input other", 3),
    _reduction("ReduceSum", Trait.SUMS, "sum"),
    _reduction("ReduceMean", Trait.CANCELS, "mean"),
    _reduction("ReduceL2", _NONE, "length", reductions.length),
    _reduction("ReduceMax", _KINKED, "maximum", reductions.largest),
    _reduction("ReduceMin", _KINKED, "minimum", reductions.least),
    _reduction("ReduceLogSumExp", Trait.AMPLIFIES, "logsumexp", reductions.logsumexp),
    _move("Reshape Flatten Squeeze Unsqueeze Identity", "view", "reshape", moves.reshaped, "input shape"),
    _move("Expand", "selection", "broadcast", moves.expanded, "input shape"),
    _move("Transpose", "bookkeeping", "transpose", moves.transposed, axes="perm"),
    _move("Gather", "embedding", "lookup", moves.gathered, "weight input", "axis"),
    _move("Slice", "selection", "slice", moves.sliced, "input starts ends axes steps"),
    _move("Concat", "selection", "concatenation", moves.joined, "", "axis"),
    # capture-onnx makes it of a quantise and a dequantise. It is measured in a way of its own.
    _node("Quantiser", QUANTISER, _NONE, lambda _: (), "input scale zero_point"),
    # Their bare names are those of PyTorch's reductions.
    OpSpec("arithmetic", Trait.CANCELS, "Onnx.Sum Onnx.Mean"),
)
