"""Fit jobs into room, and choose the machines to buy for the rest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ebbtide.model.demand import Shape
from ebbtide.model.observation import Worker
from ebbtide.model.offering import Market, Offering
from ebbtide.model.resources import CPU, GPU, MEMORY

Jobs = Counter[Shape]


@dataclass(frozen=True)
class Room:
    """The space that is left on one node."""

    workers: tuple[Worker, ...]
    spot: bool = False

    @classmethod
    def of(cls, offering: Offering) -> "Room":
        worker = Worker(offering.per_worker, offering.per_worker)
        return cls((worker,) * offering.workers, offering.market is Market.SPOT)

    def fill(self, jobs: Jobs) -> tuple["Room", Jobs]:
        """Take as many jobs as fit, in their order. Returns the room that is left and the jobs taken."""
        taken: Jobs = Counter()
        workers = []
        for worker in self.workers:
            free = worker.free
            for shape, count in jobs.items():
                if shape in worker.refuses or (self.spot and not shape.spot_ok):
                    continue
                if fitting := int(min(count - taken[shape], free.holds(shape.resources))):
                    taken[shape] += fitting
                    free -= shape.resources * fitting
            workers.append(replace(worker, free=free))
        return Room(tuple(workers), self.spot), taken


def capacity(offering: Offering, shape: Shape) -> float:
    """How many jobs of one shape an empty machine runs at once."""
    if offering.market is Market.SPOT and not shape.spot_ok:
        return 0
    return offering.per_worker.holds(shape.resources) * offering.workers


def cost(offering: Offering) -> float:
    """The price, with a trace of the size added so that the smaller of two equal prices (or none) wins."""
    amount = offering.resources.get
    return offering.price + 1e-9 * (1 + amount(CPU, 0) + amount(MEMORY, 0) / 2**33 + 10 * amount(GPU, 0))


class Packer:
    """Cheapest fit: buy the machine that holds the most worth per dollar, until nothing is left.

    A job's worth is its share of the machine that runs it most cheaply.
    """

    def __init__(self, offerings: Sequence[Offering], shapes: Iterable[Shape]) -> None:
        self._offerings = sorted(offerings, key=lambda offering: offering.name)
        self._worth = {shape: self._worth_of(shape) for shape in shapes}

    def _worth_of(self, shape: Shape) -> float:
        shares = (cost(o) / min(n, 1e6) for o in self._offerings if (n := capacity(o, shape)))
        return min(shares, default=math.inf)

    def in_order(self, jobs: Jobs) -> Jobs:
        """The hardest to place first.

        Booting machines are filled in this order too, so the next pass finds the very fit they were bought
        for, and buys nothing more.
        """
        return Counter({s: jobs[s] for s in sorted(+jobs, key=lambda s: (-self._worth[s], str(s)))})

    def buy(self, jobs: Jobs, allowed: Callable[[Offering], float]) -> Iterator[tuple[Offering, int, Jobs]]:
        """Yield an offering, how many to buy, and the load of each. `allowed` is asked anew after each."""
        jobs = self.in_order(jobs)
        while jobs:
            loads = [(o, Room.of(o).fill(jobs)[1]) for o in self._offerings if allowed(o)]
            candidates = [(offering, load) for offering, load in loads if load]
            if not candidates:
                return
            offering, load = max(candidates, key=lambda candidate: self._merit(*candidate))
            count = int(min(allowed(offering), *(jobs[shape] // n for shape, n in load.items())))
            yield offering, count, load
            jobs -= times(load, count)

    def _merit(self, offering: Offering, load: Jobs) -> tuple[float, float]:
        worth = sum(self._worth[shape] * count for shape, count in load.items())
        # Between equals, fewer machines leave more of a node limit for other work.
        return round(worth / cost(offering), 6), worth


def times(jobs: Jobs, count: int) -> Jobs:
    return Counter({shape: n * count for shape, n in jobs.items()})
