"""Where the simulated scheduler puts a job."""

import bisect
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum

from ebbtide.model.demand import Shape
from ebbtide.model.offering import Market, Offering
from ebbtide.model.resources import CPU, GPU, Resources


class Placement(Enum):
    """The worker with the fewest free CPUs, or the one with the largest free share of its CPUs."""

    PACK = "pack"
    SPREAD = "spread"


@dataclass(order=True, slots=True)
class Slot:
    """One worker. The lower `rank` wins a tie."""

    rank: tuple[float, ...]
    node_id: str = field(compare=False)
    offering: Offering = field(compare=False)
    free: Resources = field(compare=False)
    open: bool = field(default=False, compare=False)


class Places:
    """The open workers. Equal ones are looked at once, so a choice among many nodes is as quick as among a few."""

    def __init__(self) -> None:
        self._alike: dict[tuple[Offering, Resources], list[Slot]] = {}

    def open(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if not slot.open:
                slot.open = True
                bisect.insort(self._alike.setdefault((slot.offering, slot.free), []), slot)

    def close(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot.open:
                slot.open = False
                alike = self._alike[slot.offering, slot.free]
                del alike[bisect.bisect_left(alike, slot)]
                if not alike:
                    del self._alike[slot.offering, slot.free]

    def resize(self, slot: Slot, free: Resources) -> None:
        slots = [slot] if slot.open else []
        self.close(slots)
        slot.free = free
        self.open(slots)

    def best(self, shape: Shape, rule: Placement, avoided: Collection[str] = ()) -> Slot | None:
        """GPU nodes are the last choice for a job that needs no GPU."""
        choices = []
        for (offering, free), alike in self._alike.items():
            fits = free.holds(shape.resources) and admits(offering, shape)
            if fits and (slot := next((slot for slot in alike if slot.node_id not in avoided), None)):
                cpus = free.units(CPU)
                fullness = cpus if rule is Placement.PACK else -cpus / max(1, offering.per_worker.units(CPU))
                choices.append((GPU in offering.resources and GPU not in shape.resources, fullness, slot))
        return min(choices)[2] if choices else None


def admits(offering: Offering, shape: Shape) -> bool:
    labelled = all(constraint.allows(offering.all_labels) for constraint in shape.constraints)
    return labelled and (shape.spot_ok or offering.market is not Market.SPOT)
