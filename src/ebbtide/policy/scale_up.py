"""Turn purchases into launches."""

from dataclasses import replace
from itertools import groupby

from ebbtide.model import words
from ebbtide.model.actions import Launch
from ebbtide.model.node import Node, Phase
from ebbtide.model.offering import Offering
from ebbtide.policy import availability
from ebbtide.policy.draft import Draft
from ebbtide.policy.shopping import Purchase


def launch_purchases(draft: Draft, purchases: list[Purchase]) -> None:
    """What does not fit under the cap on unanswered launches is planned again when an answer comes."""
    if not purchases or availability.throttled(draft):
        return
    scaling = draft.spec.scaling
    room = scaling.max_pending - sum(node.launch_answered_at is None for node in draft.nodes.values())
    for offering, run in groupby(purchases, key=lambda purchase: purchase.offering):
        reasons: list[str] = []
        for purchase in run:
            if (count := min(purchase.count, room)) > 0:
                price = f" at {words.money(offering.price * count)}/h" if offering.price else ""
                draft.record("launch", f"{count} x {offering.name}{price}", purchase.reason)
                reasons += [purchase.reason] * count
                room -= count
        for start in range(0, len(reasons), scaling.launch_batch):
            _launch(draft, offering, reasons[start : start + scaling.launch_batch])


def _launch(draft: Draft, offering: Offering, reasons: list[str]) -> None:
    draft.state = replace(draft.state, launches=draft.state.launches + 1)
    launch = Launch(f"{draft.state.id_prefix}{draft.state.launches}", offering, len(reasons))
    draft.actions.append(launch)
    for node_id, reason in zip(launch.node_ids, reasons, strict=True):
        draft.put(Node(node_id, offering, Phase.REQUESTED, draft.now, reason, launched_at=draft.now))
