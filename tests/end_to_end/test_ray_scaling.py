"""`ebbtide run` against a real, unmodified Ray, with real nodes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support import wait_until

pytestmark = pytest.mark.ray


def node_type(price=0.1, most=2, **resources):
    return {"resources": {"cpu": 1, "memory": "1GiB", **resources}, "price": price, "boot_time": "20s", "max": most}


def machines(sandbox):
    return {p.pid for p in sandbox.processes("RAY_CLOUD_INSTANCE_ID") if p.pid == os.getsid(p.pid)}


def reasons(sandbox):
    return {node["node_type"]: node["reason"] for node in sandbox.status()["node_list"]}


def listening(sandbox):
    hosts = set()
    for process in {child for p in sandbox.processes("raylet") for child in p.parent().children(recursive=True)}:
        try:
            hosts |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
        except psutil.NoSuchProcess:
            continue
    return {host.removeprefix("::ffff:") for host in hosts}


def test_from_zero_through_two_node_types_and_a_stopped_head_back_to_zero(ray, sandbox):
    controller = ray.start().scale({"std": node_type(most=1, cpu=2), "gpu": node_type(0.9, most=1, gpu=1)})
    ray.submit(2, "label_selector={'node_type': 'std'}")
    ray.submit(1, "num_gpus=1")
    wait_until(lambda: ray.starts() == 3)
    before = machines(sandbox)
    assert len(before) == 2
    assert controller.output().count(" launch ") == 2
    assert listening(sandbox) == {"127.0.0.1"}

    (gcs,) = sandbox.processes("gcs/gcs_server")
    gcs.send_signal(signal.SIGSTOP)
    ray.finish_jobs()
    wait_until(lambda: "does not answer" in sandbox.status()["problems"].get("scheduler", ""))
    assert machines(sandbox) == before
    gcs.send_signal(signal.SIGCONT)

    assert ray.ask("ray.get(kept)") == "['std', 'std', 'gpu']"
    wait_until(lambda: not machines(sandbox) and not sandbox.status()["nodes"])
    assert ray.starts() == 3


def test_a_copy_keeps_no_node_but_an_original_and_an_actor_without_cpus_do(ray, sandbox):
    ray.start().scale({name: node_type(most=1, **{name: 1}) for name in ("maker", "reader", "host")})
    ray.ask("request_resources(bundles=[{'host': 1}])")  # However long the actor's process takes to start.
    ray.ask("kept.append(Tally.options(label_selector={'node_type': 'host'}).remote())")
    ray.ask("kept.append(make.options(resources={'maker': 1}, max_retries=0).remote())")
    assert ray.ask("ray.get(size.options(resources={'reader': 1}).remote(kept[1]))") == "1000000"
    assert ray.ask("ray.get(kept[0].add.remote())") == "1"
    ray.ask("request_resources(bundles=[])")

    staying = {
        "maker": "it holds the only copy of an object that is still referenced",
        "host": "it hosts an actor or a task that takes no resources",
    }
    wait_until(lambda: reasons(sandbox) == staying)
    assert ray.ask("len(ray.get(kept[1])), ray.get(kept[0].add.remote())") == "(1000000, 2)"
    ray.ask("kept.clear()")
    wait_until(lambda: not machines(sandbox))


def test_a_spread_placement_group_gets_a_node_for_each_bundle_until_it_is_removed(ray, sandbox):
    ray.start().scale({"std": node_type(most=3, cpu=2)})
    ray.ask("kept.append(placement_group([{'CPU': 1}] * 2, 'STRICT_SPREAD'))")
    assert ray.ask("kept[0].wait(90)") == "True"
    wait_until(lambda: reasons(sandbox) == {"std": "it holds part of a placement group"})
    assert len(machines(sandbox)) == 2
    ray.ask("remove_placement_group(kept[0])")
    wait_until(lambda: not machines(sandbox))


def test_ray_status_shows_what_boots_for_a_standing_request_and_what_failed(ray, sandbox):
    types = {"slow": node_type(), "split": node_type(cpu=2, licence=2) | {"workers": 2, "min": 1, "price": 5}}
    ray.start().scale(types, provider={"boot_delay": "1h"})
    ray.ask("request_resources(num_cpus=1)")

    def shown():
        command = [sys.executable, "-m", "ray.scripts.scripts", "status", "--verbose"]
        text = subprocess.run(command, env=ray.environment, capture_output=True, text=True, check=True).stdout
        return "slow, booting: a standing request needs it" in text and "a Ray node is one worker" in text

    wait_until(shown)
