"""The kinds of fault. Each returns a site's wrong result, or None if the site cannot have that fault."""

import math
from collections.abc import Callable
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

from .devices import EVERY_PRODUCT, Device, shortened, split_sum
from .sites import Site

SMALLEST, LARGEST = 4.0, 30.0  # times the op's own error
ACTIVATIONS = (
    functional.gelu,
    partial(functional.gelu, approximate="tanh"),
    lambda x: x * torch.sigmoid(1.702 * x),
    functional.silu,
    functional.mish,
    functional.hardswish,
    functional.relu,
)
Kind = Callable[[Site, Random], Tensor | None]


def sized(
    pattern: Kind, site: Site, random: Random, between: tuple[float, float] = (SMALLEST, LARGEST)
) -> Tensor | None:
    """Return the healthy result plus as much of the pattern as gives a log-uniform draw of `times_own`."""
    wanted = math.exp(random.uniform(*map(math.log, between)))
    error = pattern(site, random).double()

    def wrong(size: float) -> Tensor:
        return (site.healthy + size * error).to(site.healthy.dtype)

    guess = wanted * site.own / error.norm().item()
    low, high = guess / 4, guess * 4
    for _ in range(10):  # rounding makes the error uneven in the size
        middle = math.sqrt(low * high)
        low, high = (middle, high) if site.times_own(wrong(middle)) < wanted else (low, middle)
    return wrong(high) if site.times_own(wrong(high)) <= min(1.1 * wanted, between[1]) else None


def noise(site: Site, random: Random) -> Tensor:
    return torch.randn(site.healthy.shape, generator=torch.Generator().manual_seed(random.getrandbits(32)))


def _channel_axis(site: Site) -> int:
    shape, family = site.healthy.shape, site.call.family
    is_image = len(shape) == 4 and shape[2] == shape[3] and family not in ("product", "softmax", "attention")
    return 1 if is_image or family == "convolution" else len(shape) - 1


def _one_channel(site: Site, random: Random) -> Tensor:
    return _one_line(site, random, fixed=[_channel_axis(site)])


def _one_token(site: Site, random: Random) -> Tensor:
    """In an image, a token is a pixel."""
    return _one_line(site, random, fixed=[axis for axis in range(site.healthy.dim()) if axis != _channel_axis(site)])


def _one_line(site: Site, random: Random, fixed: list[int]) -> Tensor:
    shape = site.healthy.shape
    place = tuple(random.randrange(size) if axis in fixed else slice(None) for axis, size in enumerate(shape))
    error = torch.zeros(shape)
    error[place] = noise(site, random)[place]
    return error


def _scale(site: Site, random: Random) -> Tensor:
    return site.healthy.double() * random.uniform(1.010, 1.014)


def _truncation(site: Site, random: Random) -> Tensor:
    """A float32 result is cut to bfloat16. A 16-bit result loses two or three bits: a plain cut is only 2 times own."""
    bits = {torch.bfloat16: random.choice([4, 5]), torch.float16: random.choice([7, 8]), torch.float32: 7}
    return shortened(site.healthy, bits[site.healthy.dtype], truncate=True)


def _bf16_sum(site: Site, _: Random) -> Tensor:
    parts = 64 if site.call.family == "convolution" else 512
    return site.again(Device(partial(split_sum, parts=parts, kept_in=torch.bfloat16), EVERY_PRODUCT))


def _fp8_input(site: Site, _: Random) -> Tensor:
    """The input, or in backward the arriving gradient, passes through e4m3 with one scale for the tensor."""
    name, x = ("gradient", site.call.gradient) if site.gradient_of else ("input", site.call.operands["input"])
    scale = x.float().abs().max() / torch.finfo(torch.float8_e4m3fn).max
    return site.again(**{name: ((x.float() / scale).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)})


def _lost_bias(site: Site, _: Random) -> Tensor | None:
    bias = site.call.operands.get("bias")
    return None if bias is None else site.again(bias=torch.zeros_like(bias))


def _lost_last_term(site: Site, _: Random) -> Tensor:
    if site.call.family == "product":
        x = site.call.operands["input"].clone()
        x[..., -1] = 0
        return site.again(input=x)
    weight = site.call.operands["weight"].contiguous().clone()
    weight.flatten(1)[:, -1] = 0
    return site.again(weight=weight)


def _other_epsilon(site: Site, _: Random) -> Tensor | None:
    names = site.call.operands.keys() & {"eps", "variance_epsilon"}
    return _least_wrong(site, [site.again(**{name: eps}) for name in names for eps in (1e-6, 1e-5, 1e-3, 1e-2)])


def _other_activation(site: Site, _: Random) -> Tensor | None:
    x = site.call.operands["input"].float()
    return _least_wrong(site, [function(x).to(site.healthy.dtype) for function in ACTIVATIONS])


def _least_wrong(site: Site, results: list[Tensor]) -> Tensor | None:
    return min((each for each in results if site.times_own(each) >= SMALLEST), key=site.times_own, default=None)


_SUMS = {"product", "convolution"}
# Each kind's function, the families that can have it (None for all), and whether it can lie in backward.
KINDS: dict[str, tuple[Kind, set[str] | None, bool]] = {
    "wrong_channel": (partial(sized, _one_channel), None, True),
    "wrong_token": (partial(sized, _one_token), None, True),
    "random_error": (partial(sized, noise), None, True),
    "offset": (partial(sized, lambda site, _: torch.ones(site.healthy.shape)), None, True),
    "scale": (_scale, None, True),
    "truncation": (_truncation, None, True),
    "bf16_sum": (_bf16_sum, _SUMS, True),
    "fp8_input": (_fp8_input, _SUMS | {"norm", "activation", "attention"}, True),
    "lost_bias": (_lost_bias, _SUMS | {"norm"}, False),
    "lost_last_term": (_lost_last_term, _SUMS, False),
    "other_epsilon": (_other_epsilon, {"norm"}, False),
    "other_activation": (_other_activation, {"activation"}, False),
}
