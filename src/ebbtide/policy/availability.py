"""Which offerings are worth asking for now, given how their last launches went."""

import math
from dataclasses import replace

from ebbtide.model import words
from ebbtide.model.errors import Failure
from ebbtide.model.node import JOINING, Node
from ebbtide.model.offering import Offering
from ebbtide.model.state import JoinRecord, Setback
from ebbtide.policy.draft import Draft
from ebbtide.policy.lifecycle import backoff_s

JOIN_FAILURES_TO_PAUSE = 3
PAUSE_S = 600.0
_FIRST_RETRY_S = 5.0


def launch_failed(draft: Draft, offering: Offering, failure: Failure, message: str) -> None:
    last = draft.setbacks.get(offering.name)
    # Batches that fail together are one setback, not a reason to wait longer for each.
    count = 1 if last is None else last.count + (draft.now >= last.retry_at)
    wait_s = backoff_s(count, _FIRST_RETRY_S)
    draft.setbacks[offering.name] = Setback(failure, message, draft.now, draft.now + wait_s, count)
    reason = f"{failure.value}: {message}; next try in {words.duration(wait_s)}"
    draft.record("launch failed", offering.name, reason, warning=True)


def launch_worked(draft: Draft, offering: Offering) -> None:
    last = draft.setbacks.get(offering.name)
    # A batch that got the last machines says nothing against the one beside it that got none.
    if last and last.retry_at <= draft.now:
        del draft.setbacks[offering.name]


def joined(draft: Draft, node: Node) -> None:
    draft.joins[node.offering.node_type] = JoinRecord(joined_at=draft.now)


def never_joined(draft: Draft, node: Node, message: str) -> None:
    node_type = node.offering.node_type
    record = draft.joins.get(node_type, JoinRecord())
    if record.joined_at > node.launched_at:
        return  # Others of its type did join meanwhile, so the fault was this machine's.
    was_paused = pause_reason(record, draft.now) is not None
    record = replace(record, failures=record.failures + 1, failed_at=draft.now, message=message)
    draft.joins[node_type] = record
    if not was_paused and (reason := pause_reason(record, draft.now)):
        draft.record("paused", node_type, reason, warning=True)


def pause_reason(record: JoinRecord, now: float) -> str | None:
    if record.failures < JOIN_FAILURES_TO_PAUSE or now >= record.failed_at + PAUSE_S:
        return None
    return (
        f"launches are paused for {words.duration(PAUSE_S)} or until the config changes, "
        f"as {record.failures} nodes in a row never joined (the last: {record.message})"
    )


def forgive(draft: Draft) -> None:
    """Give every offering a fresh chance, as the user may just have fixed it."""
    draft.setbacks.clear()
    draft.joins.clear()


def throttled(draft: Draft) -> bool:
    """Throttling holds up every launch. It is no reason to buy something dearer."""
    return any(s.failure is Failure.THROTTLED and not draft.due(s.retry_at) for s in draft.setbacks.values())


def supply(draft: Draft, offering: Offering) -> tuple[float, str]:
    """How many of an offering may be asked for now, and why no more."""
    setback = draft.setbacks.get(offering.name)
    if setback and setback.failure is not Failure.THROTTLED and not draft.due(setback.retry_at):
        return 0, f"the last launch of {offering.name} failed ({setback.failure.value}: {setback.message})"
    record = draft.joins.get(offering.node_type)
    if record is None or record.failures < JOIN_FAILURES_TO_PAUSE:
        return math.inf, ""
    if reason := pause_reason(record, draft.now):
        draft.wake(record.failed_at + PAUSE_S)
        return 0, f"{offering.node_type} {reason}"
    on_trial = any(node.offering.node_type == offering.node_type for node in draft.nodes_in(*JOINING))
    return int(not on_trial), f"{offering.node_type} gets one node at a time until one joins"
