"""The controller's core. Every shell, real or simulated, drives this one step."""

from ebbtide import policy
from ebbtide.model.observation import Observed
from ebbtide.model.spec import ClusterSpec
from ebbtide.model.state import Decision
from ebbtide.store.database import Store


class Controller:
    def __init__(self, spec: ClusterSpec, store: Store, now: float) -> None:
        self.spec = spec
        self._store = store
        self._stored = store.load()
        self.state = policy.resume(self._stored, now)

    def step(self, observed: Observed, now: float) -> Decision:
        """Decide and store. If this raises, nothing has changed and no action may be carried out."""
        decision = policy.decide(self.spec, self.state, observed, now)
        self._store.commit(self._stored, decision, observed.finished)
        self._stored = self.state = decision.state
        return decision
