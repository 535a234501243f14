import time

from ebbtide.model.demand import Shape
from ebbtide.model.resources import Resources

GIB = 2**30


def shape(cpu=1, memory_gib=0, kind="job", spot_ok=True, constraints=(), length_s=None, **others):
    return Shape(Resources(cpu=cpu, memory=memory_gib * GIB, **others), kind, spot_ok, constraints, length_s)


def node_type(cpu, memory_gib=16, price=None, boot="60s", gpu=0, **keys):
    resources = {"cpu": cpu, "memory": f"{memory_gib}GiB", "gpu": gpu}
    return {"resources": resources, "price": cpu * 0.05 if price is None else price, "boot_time": boot, **keys}


def wait_until(condition, timeout_s=90):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for the condition at {condition.__code__}"
        time.sleep(0.05)
    return value
