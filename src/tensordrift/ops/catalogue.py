"""The catalogue of ops, by the names that PyTorch, MindSpore, ONNX and Ascend's compiler give them.

An op that is not here has no traits, and so gets no allowance for its kind.
"""

from tensordrift.ops import (
    activations,
    attention,
    collectives,
    convolutions,
    elementwise,
    embeddings,
    norms,
    onnx,
    pooling,
    products,
    reductions,
    rotary,
    softmax,
)
from tensordrift.ops.spec import OpSpec, Trait

# The families that have formulas, a file each. An op of an unknown class is tried against their guesses in this order.
FAMILIES = (
    products,
    convolutions,
    embeddings,
    activations,
    norms,
    elementwise,
    softmax,
    reductions,
    pooling,
    rotary,
    attention,
)

CATALOGUE = (
    *(spec for family in FAMILIES for spec in family.SPECS),
    *collectives.SPECS,
    *onnx.SPECS,
    OpSpec("parametrisation", classes="ParametrizationList"),
    OpSpec("recurrent", words="lstm gru rnn"),
    OpSpec("rounding", Trait.CHOOSES, names="round floor ceil sign"),
    OpSpec("sorting", Trait.CHOOSES, words="topk sort argsort msort searchsorted"),
    OpSpec("routing", Trait.CHOOSES, words="router gating expert experts moeblock moelayer moegate", last_words="moe"),
    OpSpec("optimizer", words="addcdiv adam adamw adamax nadam radam rmsprop"),
    # These may be handed memory that was never written.
    OpSpec(
        "allocation",
        names="empty empty_like empty_strided empty_with_format new_empty new_empty_strided",
        buffers="*inputs *outputs",
    ),
    OpSpec(
        "fill",
        names="zeros_like ones_like full_like new_zeros new_ones new_full new_tensor copy_ fill_ zero_ normal_ "
        "uniform_ bernoulli_ random_ __setitem__ index_copy_ index_put_ scatter_ masked_scatter_",
        signature="self",
        buffers="self",
    ),
    # These give no new numbers, or only test them. A run that lacks one at its end has lost no result.
    OpSpec(
        "bookkeeping",
        names="to type type_as float double half bfloat16 int long bool cpu cuda npu numpy tolist item detach clone "
        "contiguous view view_as flatten permute transpose t getitem identity zeros ones full arange tensor "
        "isnan isinf isfinite allclose equal any all",
        classes="DistributedDataParallel DataParallel FullyShardedDataParallel OptimizedModule",
    ),
    # The nodes of a compiled graph.
    OpSpec("graph input", names="Data"),
    OpSpec("constant", Trait.NO_KERNEL, names="Const Constant ConstantOp FileConstant Variable VariableV2"),
    OpSpec("cast", names="Cast TransData"),
    OpSpec("quantise", names="AscendQuant"),
    OpSpec("dequantise", names="AscendDequant"),
    OpSpec(
        "view",
        Trait.NO_KERNEL,
        names="Reshape ReFormat Squeeze SqueezeV2 SqueezeV3 Unsqueeze UnsqueezeV2 UnsqueezeV3 ExpandDims FlattenV2 "
        "PhonyConcat PhonySplit",
    ),
    OpSpec(
        "control",
        Trait.NO_KERNEL,
        names="NetOutput NoOp Send Recv SendNotify RecvNotify AtomicAddrClean MemSet EndGraph StreamActive "
        "StreamSwitch LabelSet LabelGoto LabelGotoEx LabelSwitchByIndex",
    ),
)
