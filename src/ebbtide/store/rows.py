"""Values of the model as rows of the store, and back."""

import json
from dataclasses import asdict
from typing import Any

from ebbtide.model.errors import Failure
from ebbtide.model.node import Cause, Node, Phase
from ebbtide.model.offering import Billing, Market, Offering
from ebbtide.model.resources import Resources
from ebbtide.model.state import JoinRecord, Setback, State

Row = dict[str, Any]

_CLUSTER = ("id_prefix", "launches", "spent", "spent_before", "initial_size_reached", "down", "spec_digest")
_NODE = (
    *("id", "since", "reason", "launched_at", "launch_answered_at"),
    *("machine_id", "output", "ready_at", "spare_since"),
)
_OFFERING = ("node_type", "zone", "workers", "price", "boot_s")


def from_cluster(state: State) -> Row:
    return {"one": 1} | {column: getattr(state, column) for column in _CLUSTER}


def to_cluster(row: Row, **parts: Any) -> State:
    flags: Row = {flag: bool(row[flag]) for flag in ("initial_size_reached", "down")}
    return State(**{column: row[column] for column in _CLUSTER} | flags | parts)


def from_node(node: Node) -> Row:
    offering = node.offering
    return {
        **{column: getattr(node, column) for column in _NODE},
        **{column: getattr(offering, column) for column in _OFFERING},
        "phase": node.phase.value,
        "cause": node.cause and node.cause.value,
        "market": offering.market.value,
        "resources": json.dumps(dict(offering.resources)),
        "billing_period_s": offering.billing.period_s,
        "billing_minimum_s": offering.billing.minimum_s,
    }


def to_node(row: Row) -> Node:
    offering = Offering(
        **{column: row[column] for column in _OFFERING},
        market=Market(row["market"]),
        resources=Resources(json.loads(row["resources"])),
        billing=Billing(row["billing_period_s"], row["billing_minimum_s"]),
    )
    return Node(
        **{column: row[column] for column in _NODE},
        offering=offering,
        phase=Phase(row["phase"]),
        cause=row["cause"] and Cause(row["cause"]),
    )


def from_setback(setback: Setback) -> Row:
    return asdict(setback) | {"failure": setback.failure.value}


def to_setback(row: Row) -> Setback:
    return Setback(Failure(row["failure"]), row["message"], row["at"], row["retry_at"], row["count"])


def to_join_record(row: Row) -> JoinRecord:
    return JoinRecord(row["joined_at"], row["failures"], row["failed_at"], row["message"])
