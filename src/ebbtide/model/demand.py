"""Jobs, always in groups: a million equal jobs are one value."""

from dataclasses import dataclass

from ebbtide.model.resources import Resources


@dataclass(frozen=True)
class Shape:
    """What one job needs. `kind` is the name that its run time is known under."""

    resources: Resources
    kind: str = ""
    spot_ok: bool = True

    def __str__(self) -> str:
        needs = f"{self.resources}" if self.spot_ok else f"{self.resources}, no spot"
        return f"{self.kind or 'job'} ({needs})"


@dataclass(frozen=True)
class Waiting:
    """Jobs that are ready and not running. `since` is the oldest one's.

    Pinned jobs can run only on workers that they name, so no new machine helps them.
    """

    shape: Shape
    count: int
    since: float
    pinned: bool = False


@dataclass(frozen=True)
class Running:
    """Jobs on one node. `since` is when the oldest one started."""

    shape: Shape
    count: int
    since: float
