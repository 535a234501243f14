"""What one pass means to buy, kept within the limits and what is on sale."""

from collections.abc import Sequence
from dataclasses import dataclass

from ebbtide.model.offering import Offering
from ebbtide.policy import availability
from ebbtide.policy.draft import Draft
from ebbtide.policy.limits import Allowance
from ebbtide.policy.packing import cost


@dataclass(frozen=True)
class Purchase:
    offering: Offering
    count: int
    reason: str


class Basket:
    def __init__(self, draft: Draft, offerings: Sequence[Offering]) -> None:
        self.cheapest_first = sorted(offerings, key=lambda offering: (cost(offering), offering.name))
        self.purchases: list[Purchase] = []
        # Every node counts until it is gone, whether it is requested, draining or of unknown outcome.
        self._allowance = Allowance(draft.spec, draft.state.total_cost(draft.now), draft.nodes.values())
        self._supply = {offering.name: availability.supply(draft, offering) for offering in offerings}

    def allowed(self, offering: Offering) -> float:
        return min(self._allowance.left(offering)[0], self._supply[offering.name][0])

    def at_limit(self, offering: Offering) -> bool:
        return not self._allowance.left(offering)[0]

    def crowded_out(self, offering: Offering) -> bool:
        return self._allowance.crowded_out(offering) and self._supply[offering.name][0] > 0

    def obstacle(self, offering: Offering) -> str:
        """Why no more of an offering can be bought."""
        return self._allowance.left(offering)[1] if self.at_limit(offering) else self._supply[offering.name][1]

    def add(self, offering: Offering, count: int, reason: str) -> None:
        self.purchases.append(Purchase(offering, count, reason))
        self._allowance.take(offering, count)
        supply, why = self._supply[offering.name]
        self._supply[offering.name] = (supply - count, why)

    def add_cheapest(self, count: int, reason: str, node_type: str | None) -> list[Offering]:
        """Add up to `count` nodes of a type, or of any type, and return them one by one."""
        added: list[Offering] = []
        for offering in self.cheapest_first:
            if node_type in (None, offering.node_type):
                more = int(min(count - len(added), self.allowed(offering)))
                if more > 0:
                    self.add(offering, more, reason)
                    added += [offering] * more
        return added

    @property
    def count(self) -> int:
        return sum(purchase.count for purchase in self.purchases)
