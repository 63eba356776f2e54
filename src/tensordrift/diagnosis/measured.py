"""A run's measurements, worked into what every test starts from."""

from tensordrift.diagnosis.calls import Calls
from tensordrift.diagnosis.deviations import Deviations
from tensordrift.diagnosis.exchanges import Exchanges
from tensordrift.diagnosis.precision import noise
from tensordrift.diagnosis.rows import Rows
from tensordrift.diagnosis.scales import Scales
from tensordrift.diagnosis.upstream import Upstream
from tensordrift.settings import Rules


class Measured:
    def __init__(self, rows: Rows, rules: Rules) -> None:
        self.rows, self.rules = rows, rules
        self.calls = Calls(rows)
        self.exchanges = Exchanges(rows, self.calls)
        self.upstream = Upstream(rows, self.calls, self.exchanges)
        self.off = Deviations(rows)
        self.scales = Scales(rows, self.calls, self.off)
        self.noise = noise(rows, self.calls, self.off, rules)
        self.attends = self.calls.any(rows.like("op_type", rules.ops.attending))  # an item an op
