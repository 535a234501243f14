"""A provider on virtual time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ebbtide.model.actions import Launch
from ebbtide.model.machine import Machine
from ebbtide.model.observation import Listing
from ebbtide.model.offering import Offering


@dataclass
class SimulatedMachine:
    node_id: str
    offering: Offering
    launched_at: float
    ended_at: float | None = None

    @property
    def booted_at(self) -> float:
        return self.launched_at + self.offering.boot_s


class SimulatedCloud:
    """`stock` is how many machines of an offering can run at once; one that is not named never runs out."""

    poll_interval_s = 0.0

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.visibility_delay_s = 0.0
        self.stock: dict[str, int] = {}
        self.machines: dict[str, SimulatedMachine] = {}
        self.running: dict[str, SimulatedMachine] = {}

    async def offerings(self, declared: Sequence[Offering]) -> Sequence[Offering]:
        return declared

    async def launch(self, launch: Launch, command: Sequence[str]) -> Sequence[Machine]:
        name = launch.offering.name
        left = self.stock.get(name, math.inf) - sum(m.offering.name == name for m in self.running.values())
        for node_id in launch.node_ids:
            if node_id not in self.machines and left > 0:
                left -= 1
                machine = SimulatedMachine(node_id, launch.offering, self._clock())
                self.machines[node_id] = self.running[node_id] = machine
        return [self._listed(self.machines[node_id]) for node_id in launch.node_ids if node_id in self.machines]

    async def list(self, now: float) -> Listing:
        visible = (m for m in self.running.values() if now >= m.launched_at + self.visibility_delay_s)
        return Listing(now, tuple(map(self._listed, visible)), self.visibility_delay_s)

    async def terminate(self, machine_ids: Sequence[str]) -> None:
        for machine_id in machine_ids:
            self.end(machine_id)

    def end(self, machine_id: str) -> None:
        if machine := self.running.pop(machine_id, None):
            machine.ended_at = self._clock()

    def _listed(self, machine: SimulatedMachine) -> Machine:
        booted = self._clock() >= machine.booted_at
        return Machine(machine.node_id, machine.node_id, machine.offering.name, machine.launched_at, booted)
