"""Why each group of jobs is not running. Reasons hold no counts, so they change only when the cause does."""

from collections.abc import Sequence

from ebbtide.model.demand import Shape, Waiting
from ebbtide.model.offering import Offering
from ebbtide.model.resources import amount_text
from ebbtide.model.state import Wait
from ebbtide.policy.packing import Jobs, capacity
from ebbtide.policy.shopping import Basket


def explain_wait(group: Waiting, basket: Basket, unplaced: Jobs, on_new_nodes: Jobs, can_queue: Jobs) -> Wait:
    shape = group.shape
    if group.pinned:
        return Wait(group, "it is tied to particular workers, so a new node would not help")
    if unplaced[shape]:
        fitting = [offering for offering in basket.cheapest_first if capacity(offering, shape)]
        if not fitting:
            return Wait(group, f"it fits no node type: {_misfit(shape, basket.cheapest_first)}", stuck=True)
        obstacles = list(dict.fromkeys(basket.obstacle(offering) for offering in fitting))
        return Wait(group, f"no more nodes can be launched for it: {'; '.join(obstacles[:3])}", stuck=True)
    if on_new_nodes[shape]:
        return Wait(group, "nodes for it are starting")
    if can_queue[shape]:
        return Wait(group, "it will start in time behind jobs of its kind, without a new node")
    return Wait(group, "there is room for it, and the scheduler has yet to place it")


def _misfit(shape: Shape, offerings: Sequence[Offering]) -> str:
    for name, amount in shape.resources.items():
        most = max((offering.per_worker.get(name, 0) for offering in offerings), default=0)
        if not most:
            return f"none has {name!r}"
        if most < amount:
            return f"it needs {amount_text(name, amount)} {name}, and the largest worker has {amount_text(name, most)}"
    if any(offering.per_worker.holds(shape.resources) for offering in offerings):
        return "it must not run on spot, and only spot machines are large enough"
    return "none has all that it needs at once"
