"""What the policy asks for, and what came of it."""

from dataclasses import dataclass

from ebbtide.model.errors import Failure
from ebbtide.model.machine import Machine
from ebbtide.model.offering import Offering


@dataclass(frozen=True)
class Launch:
    """The id is stored before the call, and is the provider's idempotency token."""

    id: str
    offering: Offering
    count: int
    at: float = 0.0

    @property
    def node_ids(self) -> tuple[str, ...]:
        return tuple(f"{self.id}-{index}" for index in range(self.count))


@dataclass(frozen=True)
class Cordon:
    node_id: str


@dataclass(frozen=True)
class Uncordon:
    node_id: str


@dataclass(frozen=True)
class Release:
    node_id: str


@dataclass(frozen=True)
class Terminate:
    node_ids: tuple[str, ...]
    machine_ids: tuple[str, ...]


Action = Launch | Cordon | Uncordon | Release | Terminate


@dataclass(frozen=True)
class Result:
    """The answer to an action. `machines` are those a launch made; `refusal` is why a release was refused."""

    action: Action
    at: float
    error: str | None = None
    failure: Failure = Failure.OUTCOME_UNKNOWN
    machines: tuple[Machine, ...] = ()
    refusal: str | None = None
