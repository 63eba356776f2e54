"""The catalogue of ops, by the names that PyTorch, MindSpore and Ascend's compiler give them.

An op that is not here has no traits, and so gets no allowance for its kind.
"""

from tensordrift.ops.spec import OpSpec, Trait

_LOSS = Trait.CANCELS | Trait.AMPLIFIES
_SQUASHES = Trait.AMPLIFIES | Trait.SATURATES

CATALOGUE = (
    OpSpec(
        "product", names="addmm baddbmm bmm mm einsum bilinear dense", words="linear matmul batchmatmul groupmatmul"
    ),
    OpSpec(
        "convolution",
        words="convtranspose conv2dtranspose conv3dtranspose conv2dbackprop conv3dbackprop",
        last_words="conv1d conv2d conv3d",
    ),
    OpSpec("arithmetic", Trait.CANCELS, names="iadd radd isub rsub", last_words="add sub"),
    OpSpec("reduction", Trait.CANCELS, names="nanmean", words="mean reduce allreduce"),
    OpSpec("reduction", Trait.SUMS, names="cumsum nansum", last_words="sum sumd"),
    OpSpec("pooling", Trait.CANCELS, words="avgpool avgpooling"),
    OpSpec("pooling", Trait.KINKED, words="maxpool maxunpool pooling"),
    OpSpec("activation", Trait.RECTIFIES | Trait.KINKED, words="relu prelu rrelu hardswish"),
    OpSpec("activation", Trait.RECTIFIES, words="gelu silu swish hswish mish"),
    OpSpec("activation", _SQUASHES, words="tanh sigmoid logsigmoid hsigmoid"),
    OpSpec("activation", _SQUASHES | Trait.KINKED, words="hardtanh hardsigmoid"),
    OpSpec("softmax", _SQUASHES, words="softmax logsoftmax"),
    OpSpec(
        "elementwise",
        Trait.AMPLIFIES,
        names="sin cos atanh arctanh tanhshrink logaddexp logsumexp logcumsumexp",
        last_words="exp",
    ),
    OpSpec("elementwise", Trait.KINKED | Trait.SATURATES, names="clip", words="clamp clipbyvalue"),
    OpSpec(
        "elementwise", Trait.KINKED, names="abs absolute where max min maximum minimum amax amin", words="hardshrink"
    ),
    OpSpec("loss", _LOSS, words="loss entropy crossentropy"),
    OpSpec("loss", _LOSS | Trait.KINKED, words="l1loss"),
    OpSpec("attention", Trait.ATTENDS, words="attention attn flashattn"),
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
    OpSpec("send", names="Distributed.send Distributed.isend"),
    OpSpec("recv", names="Distributed.recv Distributed.irecv", signature="tensor", buffers="tensor"),
    OpSpec("collective", names="batch_isend_irecv", buffers="*inputs"),  # those to fill are among those to send
    OpSpec("collective", names="Distributed.broadcast Distributed.scatter", signature="tensor", buffers="tensor"),
    OpSpec("collective", names="Distributed.all_gather", signature="tensor_list", buffers="tensor_list"),
    OpSpec("collective", names="Distributed.all_to_all", signature="output_tensor_list", buffers="output_tensor_list"),
    OpSpec("collective", names="Distributed.all_to_all_single", signature="output", buffers="output"),
    OpSpec(
        "collective",
        names="Distributed.all_gather_into_tensor Distributed._all_gather_base",
        signature="output_tensor",
        buffers="output_tensor",
    ),
    OpSpec(
        "collective",
        Trait.CANCELS,
        names="Distributed.reduce_scatter Distributed.reduce_scatter_tensor Distributed._reduce_scatter_base",
        signature="output",
        buffers="output",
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
