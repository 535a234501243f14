"""ebbtide's status, in the form that `ray status` prints."""

from collections.abc import Mapping
from typing import Any

from ebbtide.model.node import JOINING
from ebbtide.schedulers.ray.gcs import messages

_JOINING = {phase.value for phase in JOINING}


def autoscaling_state(status: Mapping[str, Any]) -> Any:
    """Nothing is ever listed as infeasible, because Ray may then fail the tasks."""
    # Ray drops a report whose version is not above the last one's, which may be an earlier controller's.
    state = messages.AutoscalingState(autoscaler_state_version=int(status["at"] * 1000))
    for node in status["node_list"]:
        if node["state"] in _JOINING:
            details = f"{node['state']}: {node['reason']}"
            state.pending_instances.add(instance_id=node["id"], ray_node_type_name=node["node_type"], details=details)
    failures = [(entry["offering"], entry["reason"], entry["at"]) for entry in status["unavailable"]]
    failures += [(f"ebbtide {part}", problem, status["at"]) for part, problem in status["problems"].items()]
    for name, reason, at in failures:
        state.failed_instance_requests.add(ray_node_type_name=name, reason=reason, start_ts=int(at), failed_ts=int(at))
    return state
