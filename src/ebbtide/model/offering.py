"""What can be bought, and what it costs."""

import math
from dataclasses import dataclass
from enum import Enum

from ebbtide.model.resources import Resources


class Market(Enum):
    ON_DEMAND = "on_demand"
    SPOT = "spot"


@dataclass(frozen=True)
class Billing:
    """Time is paid for in whole periods (0: as it passes), and for at least the minimum."""

    period_s: float = 0.0
    minimum_s: float = 0.0

    def billed_s(self, age_s: float) -> float:
        age_s = max(age_s, self.minimum_s)
        return math.ceil(age_s / self.period_s) * self.period_s if self.period_s else age_s


@dataclass(frozen=True)
class Offering:
    """A node type in one zone and market. The price is in dollars an hour."""

    node_type: str
    resources: Resources
    price: float = 0.0
    boot_s: float = 0.0
    workers: int = 1
    billing: Billing = Billing()
    market: Market = Market.ON_DEMAND
    zone: str | None = None

    @property
    def name(self) -> str:
        parts = (self.node_type, self.zone, "spot" if self.market is Market.SPOT else None)
        return "/".join(part for part in parts if part)

    @property
    def per_worker(self) -> Resources:
        """A job must fit one worker, so this is the largest job that the machine can run."""
        return self.resources // self.workers
