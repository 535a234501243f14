"""The installed decision code of Ray and Toil, asked what to buy for a queue on an empty cluster.

Each returns the cost per hour and the seconds that the decision alone took. Nothing here starts a cluster or
opens a connection.
"""

import time
from collections.abc import Mapping

from ebbtide.model.demand import Shape
from ebbtide.model.offering import Offering

_NO_LIMIT = 10**6


def ray_plan(jobs: Mapping[Shape, int], offerings: list[Offering]) -> tuple[float, float]:
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import ResourceRequestByCount

    def named(resources: Mapping[str, float]) -> dict[str, float]:
        return {name if name == "memory" else name.upper(): amount for name, amount in resources.items()}

    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs={
            o.name: NodeTypeConfig(o.name, 0, _NO_LIMIT, resources=named(o.resources)) for o in offerings
        },
        max_num_nodes=_NO_LIMIT,
        resource_requests=[
            ResourceRequestByCount(request=ResourceRequestUtil.make(named(shape.resources)), count=count)
            for shape, count in jobs.items()
        ],
    )
    started = time.process_time()
    reply = ResourceDemandScheduler().schedule(request)
    seconds = time.process_time() - started
    assert not reply.infeasible_resource_requests
    prices = {offering.name: offering.price for offering in offerings}
    return sum(prices[launch.instance_type] * launch.count for launch in reply.to_launch), seconds


def toil_plan(jobs: Mapping[Shape, int], offerings: list[Offering]) -> tuple[float, float]:
    """Toil's packer has no GPUs, so they go in as disk. Every job runs for an hour, so none queues."""
    from toil.provisioners.abstractProvisioner import Shape as ToilShape
    from toil.provisioners.clusterScaler import BinPackedFit

    def toil_shape(resources: Mapping[str, float]) -> ToilShape:
        return ToilShape(3600, int(resources.get("memory", 0)), resources["cpu"], resources.get("gpu", 0), False)

    prices = {toil_shape(o.resources): o.price for o in sorted(offerings, key=lambda offering: -offering.price)}
    queue = [toil_shape(shape.resources) for shape, count in jobs.items() for _ in range(count)]
    started = time.process_time()
    packer = BinPackedFit(list(prices), targetTime=1800)
    misfits = packer.binPack(queue)
    nodes = packer.getRequiredNodes()
    seconds = time.process_time() - started
    assert not misfits
    return sum(prices[shape] * count for shape, count in nodes.items()), seconds
