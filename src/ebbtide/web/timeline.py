"""Demand against capacity over time, in a fixed number of steps however long the trace is."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ebbtide.model.resources import CPU, GPU, IN_BYTES, MEMORY
from ebbtide.simulation.ledger import Ledger
from ebbtide.web import axes

STEPS = 300
_MOST_RESOURCES = 6
_TITLES = {CPU: "CPUs", MEMORY: "Memory", GPU: "GPUs"}

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Timeline:
    """SVG paths in a box that is `STEPS` wide and 100 high. `demand` is what runs and what waits."""

    title: str
    used_share: float
    x: axes.Axis
    y: axes.Axis
    running: str
    demand: str
    capacity: str


def timelines(ledger: Ledger) -> list[Timeline]:
    """One for each resource that jobs asked for."""
    asked = {name for shape in {run.shape for run in ledger.runs} for name in shape.resources}
    names = [*(name for name in _TITLES if name in asked), *sorted(asked - _TITLES.keys())]
    x = axes.times(max((node.ended_s for node in ledger.nodes), default=0))
    return [_timeline(ledger, name, x) for name in names[:_MOST_RESOURCES]]


def _timeline(ledger: Ledger, name: str, x: axes.Axis) -> Timeline:
    runs = [(run, run.shape.resources.get(name, 0)) for run in ledger.runs]
    running = means(((run.start_s, run.end_s, amount) for run, amount in runs), x.top)
    # A lost run lies within the wait of the run that finished its job.
    demand = means(((run.submit_s, run.end_s, amount) for run, amount in runs if not run.lost), x.top)
    capacity = means(((n.launched_s, n.ended_s, n.offering.resources.get(name, 0)) for n in ledger.nodes), x.top)
    most = round(float(max(demand.max(), capacity.max())), 6)
    y = axes.sizes(most) if name in IN_BYTES else axes.amounts(most, lambda amount: f"{amount:,.10g}", least_step=1)
    share = float(running.sum() / capacity.sum()) if capacity.any() else 0.0
    return Timeline(_TITLES.get(name, name), share, x, y, *(_path(each, y) for each in (running, demand, capacity)))


def means(spans: Iterable[tuple[float, float, float]], end_s: float) -> Floats:
    """The mean of a sum of (from, to, amount) in each step. Means keep areas true, and the area is what is billed."""
    starts, ends, amounts = np.array(list(spans), float).reshape(-1, 3).T
    at = np.clip(np.concatenate([starts, ends]) / end_s * STEPS, 0, STEPS)
    change, step = np.concatenate([amounts, -amounts]), at.astype(int)
    # A change counts for the rest of its own step, and in full from the next.
    parts = np.bincount(step, change * (step + 1 - at), STEPS + 2) + np.bincount(
        step + 1, change * (at - step), STEPS + 2
    )
    return np.asarray(parts.cumsum()[:STEPS].clip(min=0), float)


def _path(values: Floats, y: axes.Axis) -> str:
    heights = [round(100 - y.place(value), 1) for value in values.tolist()]
    changes = zip(range(STEPS), [100, *heights], heights, strict=False)
    return "M0 100" + "".join(f"H{x}V{new:g}" for x, old, new in changes if new != old) + f"H{STEPS}V100"
