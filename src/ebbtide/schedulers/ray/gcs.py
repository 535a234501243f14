"""The calls that Ray's head offers to an autoscaler.

They go over plain gRPC, because Ray's own client can end the whole process when the head stays away.
"""

from typing import Any

import grpc
from ray.core.generated import autoscaler_pb2

from ebbtide.model.errors import SchedulerError

# Generated at Ray's build, with no types.
messages: Any = autoscaler_pb2

TIMEOUT_S = 10.0
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel would inherit the back-off of an old one.
)
_BAD_TOKEN = "it wants a token, and got none or a wrong one; set scheduler.token_file"
_WHY = {
    grpc.StatusCode.UNAVAILABLE: "nothing answers there",
    grpc.StatusCode.DEADLINE_EXCEEDED: "it does not answer",
    grpc.StatusCode.UNAUTHENTICATED: _BAD_TOKEN,
}


class Gcs:
    """Every call blocks, and raises SchedulerError."""

    def __init__(self, address: str, token: str | None) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()

    def state(self) -> Any:
        return self._call("GetClusterResourceState").cluster_resource_state

    def drain_if_idle(self, ray_id: bytes) -> bool:
        """The node itself decides, so nothing can start between the check and the drain."""
        return self._drain(ray_id, messages.DRAIN_NODE_REASON_IDLE_TERMINATION)

    def drain(self, ray_id: bytes) -> None:
        """The node takes no more work, and leaves once it is idle. It has no deadline and no way back."""
        self._drain(ray_id, messages.DRAIN_NODE_REASON_PREEMPTION)

    def report(self, autoscaling_state: Any) -> None:
        self._call("ReportAutoscalingState", autoscaling_state=autoscaling_state)

    def close(self) -> None:
        self._channel.close()

    def _drain(self, ray_id: bytes, reason: int) -> bool:
        reply = self._call("DrainNode", node_id=ray_id, reason=reason, reason_message="ebbtide gives it back")
        return bool(reply.is_accepted)

    def _call(self, name: str, **fields: Any) -> Any:
        request = getattr(messages, f"{name}Request")(**fields).SerializeToString()
        method: Any = self._channel.unary_unary(f"/ray.rpc.autoscaler.AutoscalerStateService/{name}")
        try:
            reply = method(request, timeout=TIMEOUT_S, metadata=self._metadata)
        except grpc.RpcError as error:
            why = _WHY.get(error.code()) or f"{name} failed: {error.details()}"
            raise SchedulerError(f"cannot use the Ray head at {self._address}: {why}") from None
        return getattr(messages, f"{name}Reply").FromString(reply)
