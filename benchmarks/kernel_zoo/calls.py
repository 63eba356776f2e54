"""Intercept the ops of a run beneath its dumper: leaf modules, or the APIs that msprobe records."""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from itertools import count
from typing import Any

from msprobe.pytorch.dump.api_dump.api_register import ApiTemplate
from torch import Tensor, nn

# Family by the name of a module's class or of one of its bases. The first match counts.
MODULES = {
    "product": r"Linear$|^Conv1D$",
    "convolution": r"^_ConvNd$",
    "embedding": r"^Embedding$",
    "norm": r"Norm|GRN$",
    "activation": r"Activation$|GELU|Gelu|ReLU|SiLU|Tanh$|Sigmoid$|Snake",
    "pooling": r"Pool\dd$",
}
# Family by the name of an API, with the names of its leading arguments.
APIS = {
    r"linear|matmul|__matmul__|bmm": ("product", "input weight bias"),
    r"addmm|baddbmm": ("product", "bias input weight"),
    r"conv(_transpose)?\dd": ("convolution", "input weight bias"),
    r"embedding": ("embedding", "input weight"),
    r"layer_norm|group_norm": ("norm", "input shape weight bias eps"),
    r"batch_norm": ("norm", "input mean variance weight bias training momentum eps"),
    r"gelu|silu|relu|hardtanh|leaky_relu|tanh|sigmoid": ("activation", "input"),
    r"softmax": ("softmax", "input"),
    r"(__)?r?(add|sub|mul|truediv|pow|rsqrt)(__)?": ("elementwise", "input"),
    r"mean|sum": ("reduction", "input"),
    r"(adaptive_)?(avg|max)_pool\dd": ("pooling", "input"),
    r"scaled_dot_product_attention": ("attention", "input"),
}


@dataclass
class Call:
    """One call of an op. `function(**operands)` makes it, and can make it again with other operands."""

    name: str  # of its forward record
    family: str
    function: Callable[..., Any]
    operands: dict[str, Any]  # the arguments, and a module's parameters and settings
    leaf: str | None = None  # for an API: the forward record of the leaf module that calls it
    result: Tensor | None = None
    gradient: Tensor | None = None  # of the loss with respect to the result
    recorded_gradients: Sequence[str] = ()  # the operands whose gradients the dumper records for this op

    @property
    def is_api(self) -> bool:
        return not self.name.startswith("Module.")


Handler = Callable[[Call], Any]  # makes the call, and returns its result


class Interceptor:
    """Passes the calls of a model to a handler. It changes the model and msprobe, so use it in a forked process."""

    def __init__(self, model: nn.Module, handler: Handler, *, apis: bool) -> None:
        self._handler, self._apis = handler, apis
        self._active = False
        self._leaf: str | None = None
        for path, module in model.named_modules():
            if not any(True for _ in module.children()):
                self._wrap_module(f"Module.{path}.{type(module).__name__}", module)
        if apis:
            self._wrap_apis()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._active = True
        yield
        self._active = False

    def _wrap_module(self, prefix: str, module: nn.Module) -> None:
        forward, numbers = module.forward, count()
        classes = [each.__name__ for each in type(module).__mro__]
        family = next((key for key, it in MODULES.items() if any(re.search(it, name) for name in classes)), None)

        @wraps(forward)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._leaf = f"{prefix}.forward.{next(numbers)}"
            handled = family and args and not self._apis
            call = handled and _module_call(self._leaf, family, module, args, kwargs)
            result = self._handler(call) if call else forward(*args, **kwargs)
            self._leaf = None
            return result

        module.forward = wrapped

    def _wrap_apis(self) -> None:
        forward = ApiTemplate.forward

        def wrapped(api: ApiTemplate, *args: Any, **kwargs: Any) -> Any:
            name = vars(api).pop("full_forward_name", None)  # msprobe names only the calls that it records
            known = (
                name
                and self._active
                and next((it for key, it in APIS.items() if re.fullmatch(key, api.api_name)), None)
            )
            if not known:
                return forward(api, *args, **kwargs)
            names = [*known[1].split(), *map(str, range(len(args)))][: len(args)]
            keywords = {f"{key}_" if key in names else key: key for key in kwargs}

            def function(**operands: Any) -> Any:
                return forward(api, *map(operands.get, names), **{key: operands[it] for it, key in keywords.items()})

            operands = dict(zip([*names, *keywords], [*args, *kwargs.values()], strict=True))
            return self._handler(Call(name, known[0], function, operands, self._leaf))

        ApiTemplate.forward = wrapped


def _module_call(name: str, family: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    def function(input: Tensor, **state: Any) -> Any:
        stand_in = copy.copy(module)
        vars(stand_in).update(state)
        return type(module).forward(stand_in, input, *args[1:], **kwargs)

    epsilon = {key: value for key, value in vars(module).items() if key in ("eps", "variance_epsilon")}
    return Call(name, family, function, {"input": args[0], **module._parameters, **module._buffers, **epsilon})


def gradient_slot(result: Tensor, operand: Tensor) -> int | None:
    """Return which output of the result's autograd node goes to the operand. msprobe records only that node."""
    for slot, (node, index) in enumerate(result.grad_fn.next_functions):
        feeds_result = operand.grad_fn is not None and node is operand.grad_fn and index == operand.output_nr
        if feeds_result or getattr(node, "variable", None) is operand:
            return slot
    return None
