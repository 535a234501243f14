"""The second shell around the controller's step: the same policy and store, on virtual time."""

from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from ebbtide.controller.calls import perform
from ebbtide.controller.step import Controller
from ebbtide.model.actions import Action, Result
from ebbtide.model.errors import EbbtideError
from ebbtide.model.observation import Observed
from ebbtide.model.spec import ClusterSpec
from ebbtide.model.state import Decision
from ebbtide.simulation.cloud import SimulatedCloud, SimulatedMachine
from ebbtide.simulation.scheduler import SimulatedScheduler
from ebbtide.store.database import Store

T = TypeVar("T")


class Simulation:
    """In each tick jobs end and nodes join, then the scheduler places jobs, then the controller steps."""

    def __init__(self, spec: ClusterSpec) -> None:
        self.now = 0.0
        self.cloud = SimulatedCloud(self._clock)
        self.scheduler = SimulatedScheduler(self._clock)
        self.store = Store()
        self.controller = Controller(spec, self.store, self.now)
        self.can_join: Callable[[SimulatedMachine], bool] = lambda machine: True
        self.down = False
        self.seen = Observed()
        self._results: list[Result] = []
        self._joined: set[str] = set()

    def _clock(self) -> float:
        return self.now

    def tick(self) -> Decision:
        self._move_world()
        self.seen = self.look()
        decision = self.controller.step(replace(self.seen, results=tuple(self._results), down=self.down), self.now)
        self._results = [result for action in decision.actions if (result := self.carry_out(action))]
        self.now += self.controller.spec.scaling.interval_s
        return decision

    def restart_controller(self) -> None:
        """As after a kill: only the store is left."""
        self.controller = Controller(self.controller.spec, self.store, self.now)
        self.seen, self._results = Observed(), []

    def look(self) -> Observed:
        observation = _unless_it_fails(self.scheduler.observe(self.now))
        return Observed(
            observation,
            listing=_unless_it_fails(self.cloud.list(self.now)) or self.seen.listing,
            offerings=tuple(finish(self.cloud.offerings(self.controller.spec.declared))),
            finished=observation.finished if observation else (),
        )

    def carry_out(self, action: Action) -> Result | None:
        """None is a call that has not been answered."""
        return finish(perform(action, self.cloud, self.scheduler, self._clock))

    def _move_world(self) -> None:
        for node_id in self._joined - self.cloud.running.keys():
            self._joined.remove(node_id)
            self.scheduler.drop(node_id)
        for node_id, machine in self.cloud.running.items():
            if node_id not in self._joined and machine.booted_at <= self.now and self.can_join(machine):
                self._joined.add(node_id)
                self.scheduler.join(node_id, machine.offering)
        self.scheduler.advance()


def finish(call: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits, as those of the simulated adapters, with no event loop."""
    try:
        call.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("a simulated adapter tried to wait")


def _unless_it_fails(call: Coroutine[Any, Any, T]) -> T | None:
    try:
        return finish(call)
    except EbbtideError:
        return None
