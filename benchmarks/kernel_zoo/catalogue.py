"""Which runs the zoo holds. A run's name is its folder, and the seed of its fault."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from . import blind, development, held_out

SPLITS = {"development": development.ARCHITECTURES, "held_out": held_out.ARCHITECTURES, "blind": blind.ARCHITECTURES}
ARCHITECTURES = development.ARCHITECTURES | held_out.ARCHITECTURES | blind.ARCHITECTURES
MSPROBE_LEVELS = "L1", "mix", "L0", "mix", "L1"

# Healthy variants: (precision, device, sdpa), and the trait that a model needs for each.
VARIANTS = {
    ("bf16", "rounded_attention", True): "sdpa",
    ("fp32", "tf32_convolutions", False): "convolution",
    ("fp16", None, False): "",
    ("bf16", "late_bias", False): "bias",
    ("autocast", None, False): "",
    ("fp32", "tf32", False): "",
    ("bf16", "split", False): "",
    ("bf16", None, True): "sdpa",
    ("fp32", "split", False): "",
    ("fp32", "tf32_truncated", False): "",
}


@dataclass(frozen=True)
class Run:
    architecture: str
    level: str = "capture"  # our dumper, or msprobe's at L0, L1 or mix
    precision: str = "fp32"  # or bf16, fp16, autocast (to bf16)
    device: str | None = None  # a key of devices.DEVICES
    sdpa: bool = False
    fault: int | None = None  # its number within the architecture
    two_faults: bool = False

    @property
    def records_apis(self) -> bool:
        return self.level in ("L1", "mix")

    @property
    def twin(self) -> "Run":
        """The same run without its fault."""
        return replace(self, fault=None, two_faults=False)

    @property
    def golden(self) -> "Run":
        """Its attention is fused only at L1. At mix, a fused attention is an op that the target alone has."""
        return Run(self.architecture, self.level, sdpa=self.sdpa and self.level == "L1")

    @property
    def name(self) -> str:
        parts = self.level, self.precision, self.device, self.sdpa and "sdpa", self.fault and f"fault{self.fault}"
        return f"{self.architecture}/{'-'.join(filter(None, parts))}"


def targets(split: str) -> Iterator[Run]:
    """Yield seven healthy runs and eight faulty ones for each architecture. The variants take turns."""
    uses = Counter()
    for turn, (name, architecture) in enumerate(SPLITS[split].items()):
        suitable = [variant for variant, trait in VARIANTS.items() if trait in architecture.traits]
        chosen = sorted(suitable, key=uses.__getitem__)[:5]
        uses.update(chosen)
        others = [
            Run(name, "capture", precision, f"split{2 + turn % 3}" if device == "split" else device, sdpa)
            for precision, device, sdpa in chosen
        ]
        level = MSPROBE_LEVELS[turn % len(MSPROBE_LEVELS)]
        plain = Run(name, "capture", "bf16")
        probed = Run(name, level, "bf16", sdpa="sdpa" in architecture.traits and turn % 3 != 1)
        other_probed = replace(others.pop(turn % len(others)), level=level)
        yield from dict.fromkeys([plain, probed, other_probed, *others])
        twins = [*[plain] * 4, probed, other_probed if turn % 3 == 2 else probed, *others[turn % 3 :][:2]]
        for number, twin in enumerate(twins, 1):
            yield replace(twin, fault=number, two_faults=number == 1 and turn % 3 != 2)
