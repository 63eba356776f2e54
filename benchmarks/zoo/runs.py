"""Descriptions of runs and of the faults planted in them. A run's name is its folder."""

from dataclasses import dataclass, replace

from .faults import Defect


@dataclass(frozen=True)
class Fault:
    defect: Defect
    path: str  # of the module whose code or state is wrong
    size: float = 0.0
    times_noise: float | None = None  # choose the size that gives this many times the healthy error at the op
    api: str | None = None  # the fault is in the module's first call of this function, as msprobe names it
    seen_at: str | None = None  # for a fault in code between modules: the child that is first fed a wrong input
    step: int = 0


@dataclass(frozen=True)
class Run:
    architecture: str
    level: str = "capture"  # our dumper, or msprobe's at L0, L1 or mix
    precision: str = "fp32"  # or bf16, fp16, autocast (to bf16)
    statistics: bool = False
    padded: bool = False
    forward_only: bool = False
    training: bool = False  # batch norm uses the statistics of the batch
    optimizer: str | None = None  # sgd or adam, for three steps
    sdpa: bool = False
    split_sums: bool = False  # matrix products and convolutions are summed in two halves
    two_threads: bool = False
    fault: Fault | None = None

    @property
    def steps(self) -> int:
        return 3 if self.optimizer else 1

    @property
    def dumper(self) -> str:
        return "capture" if self.level == "capture" else "msprobe"

    @property
    def records_apis(self) -> bool:
        return self.level in ("L1", "mix")

    @property
    def twin(self) -> "Run":
        """The same run without its fault."""
        return replace(self, fault=None)

    @property
    def noise_run(self) -> "Run":
        """The golden's code in this run's precision."""
        return replace(self, fault=None, sdpa=False, split_sums=False, two_threads=False)

    @property
    def golden(self) -> "Run":
        return replace(self.noise_run, precision="fp32")

    @property
    def name(self) -> str:
        flags = [flag for flag, value in vars(self).items() if value is True]
        parts = [self.level, self.precision, *flags, self.optimizer, self.fault and self.fault.defect.kind]
        return f"{self.architecture}/{'-'.join(filter(None, parts))}"
