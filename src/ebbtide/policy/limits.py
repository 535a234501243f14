"""The user's limits, as an allowance that every node draws on."""

import math
from collections import Counter
from collections.abc import Iterable

from ebbtide.model import words
from ebbtide.model.node import Node
from ebbtide.model.offering import Offering
from ebbtide.model.spec import ClusterSpec

# Prices are decimal fractions: three nodes at $0.10 must fit a limit of $0.30.
_ROUNDING = 1e-9


class Allowance:
    def __init__(self, spec: ClusterSpec, total_cost: float, nodes: Iterable[Node] = ()) -> None:
        self._spec = spec
        self._total_cost = total_cost
        self._by_type: Counter[str] = Counter()
        self._nodes = 0
        self._cost_per_hour = 0.0
        for node in nodes:
            self.take(node.offering)

    def take(self, offering: Offering, count: int = 1) -> None:
        self._by_type[offering.node_type] += count
        self._nodes += count
        self._cost_per_hour += offering.price * count

    def left(self, offering: Offering) -> tuple[float, str]:
        """How many more of an offering the limits allow, and the limit that allows no more."""
        name, limits = offering.node_type, self._spec.limits
        if name not in self._spec.node_types:
            return 0, f"the config has no node type {name}"
        most = self._spec.node_types[name].max
        bounds = [
            (most - self._by_type[name], f"node_types.{name}.max is {most:.0f}"),
            (limits.max_nodes - self._nodes, f"limits.max_nodes is {limits.max_nodes:.0f}"),
        ]
        if offering.price and math.isfinite(limits.cost_per_hour):
            affordable = math.floor((limits.cost_per_hour - self._cost_per_hour) / offering.price + _ROUNDING)
            bounds.append((affordable, f"limits.cost_per_hour is {words.money(limits.cost_per_hour)}"))
        if offering.price and self._total_cost >= limits.total_cost:
            bounds.append((0, f"limits.total_cost of {words.money(limits.total_cost)} is spent"))
        count, limit = min(bounds, key=lambda bound: bound[0])
        return max(count, 0), limit

    def crowded_out(self, offering: Offering) -> bool:
        """Whether it is nodes of other types that leave no place for this offering."""
        alone = Allowance(self._spec, self._total_cost)
        alone.take(offering, self._by_type[offering.node_type])
        return not self.left(offering)[0] and alone.left(offering)[0] > 0


def over_limit(spec: ClusterSpec, total_cost: float, best_first: Iterable[Node]) -> dict[str, str]:
    """The nodes that the limits leave no place for, each with the limit in its way."""
    seen: Counter[str] = Counter()

    def above_minimum(node: Node) -> bool:
        name = node.offering.node_type
        seen[name] += 1
        return name not in spec.node_types or seen[name] > spec.node_types[name].min

    allowance = Allowance(spec, total_cost)
    over = {}
    for node in sorted(best_first, key=above_minimum):
        count, limit = allowance.left(node.offering)
        if count:
            allowance.take(node.offering)
        else:
            over[node.id] = limit
    return over
