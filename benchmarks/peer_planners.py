"""The installed decision code of Ray and Toil, asked what to buy for a queue on an empty cluster.

Each returns the cost per hour and the seconds that the decision alone took. Nothing here starts a cluster or
opens a connection.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from ebbtide.model.demand import Shape
from ebbtide.model.offering import Offering

NO_LIMIT = 10**6
TOIL_TARGET_S = 1800


def ray_resources(resources: Mapping[str, float]) -> dict[str, float]:
    return {name if name == "memory" else name.upper(): amount for name, amount in resources.items()}


def ray_request(jobs: Mapping[Shape, int], offerings: Iterable[Offering], **more: Any) -> Any:
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import ResourceRequestByCount

    return SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            o.name: NodeTypeConfig(o.name, 0, NO_LIMIT, resources=ray_resources(o.resources)) for o in offerings
        },
        max_num_nodes=NO_LIMIT,
        resource_requests=[
            ResourceRequestByCount(request=ResourceRequestUtil.make(ray_resources(shape.resources)), count=count)
            for shape, count in jobs.items()
        ],
        **more,
    )


def ray_plan(jobs: Mapping[Shape, int], offerings: list[Offering]) -> tuple[float, float]:
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler

    request = ray_request(jobs, offerings)
    started = time.process_time()
    reply = ResourceDemandScheduler().schedule(request)
    seconds = time.process_time() - started
    assert not reply.infeasible_resource_requests
    prices = {offering.name: offering.price for offering in offerings}
    return sum(prices[launch.instance_type] * launch.count for launch in reply.to_launch), seconds


def toil_shape(resources: Mapping[str, float], run_s: float = 3600) -> Any:
    """Toil's packer has no GPUs, so they go in as disk. It takes a node to last for an hour."""
    from toil.provisioners.abstractProvisioner import Shape as ToilShape

    return ToilShape(run_s, int(resources.get("memory", 0)), resources["cpu"], resources.get("gpu", 0), False)


def toil_node_shapes(offerings: Iterable[Offering]) -> dict[Any, Offering]:
    """Toil knows a node type by its shape alone, so of equal ones it gets the cheapest."""
    return {toil_shape(o.resources): o for o in sorted(offerings, key=lambda offering: -offering.price)}


def toil_plan(jobs: Mapping[Shape, int], offerings: list[Offering]) -> tuple[float, float]:
    """Every job runs for an hour, so none queues."""
    from toil.provisioners.clusterScaler import BinPackedFit

    types = toil_node_shapes(offerings)
    queue = [toil_shape(shape.resources) for shape, count in jobs.items() for _ in range(count)]
    started = time.process_time()
    packer = BinPackedFit(list(types), targetTime=TOIL_TARGET_S)
    misfits = packer.binPack(queue)
    nodes = packer.getRequiredNodes()
    seconds = time.process_time() - started
    assert not misfits
    return sum(types[shape].price * count for shape, count in nodes.items()), seconds
