"""The form of an entry in the catalogue."""

from dataclasses import dataclass
from enum import Flag, auto

from tensordrift.ops.formula import Offer


class Trait(Flag):
    """A behaviour that ops of several families share."""

    NONE = 0
    CANCELS = auto()  # its terms may cancel, and leave an output far smaller than its inputs
    SUMS = auto()  # it adds many elements of one input into each of its output
    AMPLIFIES = auto()  # as exp does, it turns absolute error into relative error
    SATURATES = auto()  # it maps Inf to a finite number
    KINKED = auto()  # its gradient jumps at some value of its input
    CHOOSES = auto()  # its output jumps at a tie
    ATTENDS = auto()  # it takes a softmax of products
    NO_KERNEL = auto()  # a device runs nothing for it, and so dumps nothing


@dataclass(frozen=True)
class OpSpec:
    """All that is known of one kind of op. Each text is a list, separated by spaces; names match in any letter case."""

    family: str
    traits: Trait = Trait.NONE
    names: str = ""  # exact. "add" stands for Torch.add, Tensor.add_ and Tensor.__add__; "Torch.add" for that alone
    words: str = ""  # whole words anywhere in a name, less their underscores: "topk" is in TopKGate and npu_top_k
    last_words: str = ""  # the same, at the end of a name only: a SparseMoe is a mixture of experts, and a MoeNorm not
    classes: str = ""  # exact, in their letter case: the modules that compute what the APIs in `names` do
    signature: str = ""  # its first arguments, in order
    buffers: str = ""  # the arguments whose values it does not read; or all its "*inputs" or "*outputs"
    formulas: Offer | None = None  # what its exact name promises, given its arguments and attributes
    guesses: Offer | None = None  # what it may compute, given its shapes. A golden must certify these
