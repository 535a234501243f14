"""The Ray adapter against a real, unmodified head and real nodes."""

import asyncio
from dataclasses import replace

import pytest

from ebbtide.config.loading import load_mapping
from ebbtide.config.sections import Home
from ebbtide.model.demand import Constraint, Layout
from ebbtide.model.errors import ConfigError, ProviderError, SchedulerError
from ebbtide.schedulers.ray import commands, config, tokens
from ebbtide.schedulers.ray.config import RayConfig
from ebbtide.testing.scheduler_contract import TWO_CPUS, SchedulerContract

from support import node_type, shape

pytestmark = pytest.mark.ray


@pytest.fixture
def bed(ray):
    return ray.start()


class TestRay(SchedulerContract):
    reports_single_jobs = False
    bars_late_nodes = False


def test_every_kind_of_demand_is_seen_whole_in_one_observation(bed):
    bed.submit(20_000)
    bed.submit(3, "num_gpus=0.5, memory=2**30, resources={'licence': 1}")
    bed.submit(2, "num_cpus=2, label_selector={'zone': 'in(b,a)', 'market': '!spot'}")
    bed.submit(1, "num_cpus=3, resources={'node:__internal_head__': 0.01}")
    bed.ask("kept.append(Tally.options(num_cpus=4).remote())")
    for count, strategy in enumerate(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"], start=2):
        bed.ask(f"kept.append(placement_group([{{'CPU': 1}}] * {count}, '{strategy}'))")
    bed.ask("kept.append(placement_group([{'GPU': 1}], bundle_label_selector=[{'zone': 'a'}]))")
    bed.submit(4, "scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(kept[-2])")
    bed.ask("request_resources(num_cpus=6, bundles=[{'GPU': 2}])")

    one = shape(kind="")
    rules = (Constraint("market", ("spot",), negated=True), Constraint("zone", ("a", "b")))
    waiting = {
        (one, 20_000, False),
        (shape(1, 1, "", gpu=0.5, licence=1), 3, False),
        (shape(2, kind="", constraints=rules), 2, False),
        (shape(3, kind=""), 1, True),
        (shape(4, kind=""), 1, False),
    }

    async def scenario(scheduler):
        seen = await bed.eventually(
            scheduler.observe, lambda seen: {(g.shape, g.count, g.pinned) for g in seen.waiting} == waiting
        )
        assert set(seen.requests) == {(one, 6), (shape(0, kind="", gpu=2), 1)}
        assert {(gang.members, gang.layout) for gang in seen.gangs} == {
            (((one, 2),), Layout.ANY),
            (((one, 3),), Layout.ANY),
            (((one, 4),), Layout.PACKED),
            (((one, 5),), Layout.SPREAD),
            (((shape(0, kind="", gpu=1, constraints=(Constraint("zone", ("a",)),)), 1),), Layout.ANY),
        }
        assert (seen.nodes, seen.arrived, seen.finished, seen.can_uncordon) == ({}, (), (), False)

    bed.run(scenario)


def test_with_a_token_ray_itself_refuses_to_release_an_actor_or_an_only_copy(ray, tmp_path):
    (tmp_path / "token").write_text("f00d" * 16 + "\n")
    bed = ray.start(token_file=tmp_path / "token")
    bed.start_node("a1-0", TWO_CPUS)

    async def refused_for(scheduler, cause):
        await bed.eventually(scheduler.observe, lambda seen: cause in "".join(seen.nodes["a1-0"].holds))
        assert await scheduler.release("a1-0") is not None

    async def scenario(scheduler):
        bed.ask("kept.append(Tally.options(label_selector={'node_type': 'two'}).remote())")
        assert bed.ask("ray.get(kept[0].add.remote())") == "1"
        await refused_for(scheduler, "actor")
        assert bed.ask("ray.get(kept[0].add.remote())") == "2"
        bed.ask("kept.append(make.options(max_retries=0).remote()), ray.kill(kept[0])")
        await refused_for(scheduler, "only copy")
        await scheduler.cordon("a1-0")
        await bed.eventually(scheduler.observe, lambda seen: seen.nodes["a1-0"].cordoned)
        await refused_for(scheduler, "only copy")
        assert bed.ask("len(ray.get(kept[1]))") == "1000000"
        bed.ask("kept.clear()")
        await bed.eventually(lambda _: scheduler.release("a1-0"), lambda refusal: refusal is None)

    bed.run(scenario)
    with pytest.raises(SchedulerError, match=r"wants a token.*scheduler\.token_file"):
        asyncio.run(RayConfig(type="ray").build(bed.home, bed.address).observe(0))


def test_a_missing_ray_is_named_with_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setattr(config.util, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"needs Ray.*pip install '/path/to/ebbtide\[ray\]'"):
        RayConfig(type="ray").head_command(Home("test", tmp_path))


@pytest.mark.parametrize(("version", "warned"), [("2.61.3", False), ("2.6.1", True), ("3.0.0.dev0", True)])
def test_an_untested_version_is_warned_of(monkeypatch, version, warned):
    monkeypatch.setattr(config.metadata, "version", lambda name: version)
    loaded = load_mapping({"name": "c", "scheduler": {"type": "ray"}, "node_types": {"a": node_type(2)}})
    assert any(f"Ray {version} is untested" in warning for warning in loaded.warnings) == warned


def test_settings_that_ray_cannot_use_are_named(tmp_path):
    with pytest.raises(ValueError, match="ray start --address"):
        RayConfig(type="ray", address="ray://127.0.0.1:10001")
    with pytest.raises(ProviderError, match=r"node_types\.two\.workers"):
        commands.worker("127.0.0.1:6379", "a1-0", replace(TWO_CPUS, workers=2), {})
    (tmp_path / "token").touch()
    with pytest.raises(ConfigError, match="should hold Ray's token"):
        tokens.read(tokens.find(tmp_path / "token", None))
