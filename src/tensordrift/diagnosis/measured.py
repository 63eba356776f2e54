"""A run's measurements, worked into what every test starts from."""

import pyarrow as pa

from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.deviations import deviations
from tensordrift.diagnosis.exchanges import Exchanges
from tensordrift.diagnosis.precision import noise
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.scales import Scales
from tensordrift.diagnosis.upstream import Upstream
from tensordrift.settings import Rules


class Measured:
    def __init__(self, tensors: pa.Table, rules: Rules) -> None:
        self.rules = rules
        self.rows = Rows(tensors)
        self.calls = Calls(self.rows)
        self.exchanges = Exchanges(self.rows, self.calls)
        self.upstream = Upstream(self.rows, self.calls, self.exchanges)
        self.off = deviations(self.rows)
        self.noise = noise(self.rows, self.calls, self.off, rules)
        self.scales = Scales(self.rows, self.calls, self.off)
        self.attends = self.calls.any(self.rows.like("op_type", rules.ops.attending))  # an item an op
