import sqlite3
from dataclasses import fields, replace

import pytest

from ebbtide import AlreadyRunningError, EbbtideError
from ebbtide.model.state import Decision, Event
from ebbtide.store import database, rows
from ebbtide.store.database import Store
from ebbtide.store.folder import Folder

from support import node_type
from support.world import World


def busy_world():
    types = {"sold-out": node_type(4, price=0.1), "dud": node_type(4), "std": node_type(4, price=1 / 3, workers=2)}
    types["std"]["billing"] = {"period": "1h", "minimum": "2h"}
    world = World(types, join_timeout="70s")
    world.cloud.stock["sold-out"] = 0
    world.can_join = lambda machine: machine.offering.node_type == "std"
    world.submit(13, runtime_s=200, cpu=0.9)
    return world


def test_what_is_loaded_is_what_was_decided_after_every_pass():
    world = busy_world()
    for _ in range(160):
        world.tick()
        decided = world.controller.state
        calls = {"calling": False, "call_answered_at": 0, "call_failures": 0, "retry_at": 0}
        nodes = {name: replace(node, **calls) for name, node in decided.nodes.items()}
        loaded = world.store.load()
        names = [field.name for field in fields(decided)]
        unstored = {name: getattr(loaded, name) for name in names[names.index("listed_at") :]}
        assert loaded == replace(decided, nodes=nodes, **unstored)
        assert list(loaded.nodes) == list(nodes)
    assert loaded.attempts and loaded.lessons and loaded.run_times and loaded.joins and loaded.spent
    assert world.store.events(10_000) == world.events


def test_a_steady_pass_writes_nothing():
    world = World()
    world.submit(9, runtime_s=9999)
    world.run(200)
    written = world.store._db.total_changes
    world.run(200)
    assert world.store._db.total_changes == written


def test_a_pass_that_cannot_be_stored_changes_nothing(monkeypatch):
    def full_disk(node):
        raise sqlite3.OperationalError("database or disk is full")

    world = World()
    world.tick()
    before = world.store.load()
    world.submit(1)
    with monkeypatch.context() as patch, pytest.raises(EbbtideError, match="disk is full"):
        patch.setattr(rows, "from_node", full_disk)
        world.tick()
    assert (world.store.load(), world.nodes, world.cloud.machines) == (before, {}, {})
    world.run_to_zero()


def test_old_history_is_dropped_and_its_cost_is_kept(monkeypatch):
    monkeypatch.setattr(database, "EVENTS_KEPT", 5)
    monkeypatch.setattr(database, "GONE_NODES_KEPT", 2)
    world = World({"std": node_type(4, price=1, billing={"minimum": "1h"})})
    for _ in range(6):
        world.submit(1, runtime_s=5)
        world.run_to_zero()
    assert world.store.events(100) == world.events[-5:]
    assert len(world.store._select("nodes")) == 2
    assert world.store.load().spent == 6


def test_any_text_can_be_recorded():
    store = Store()
    event = Event(1, "waiting", "'); DROP TABLE nodes; --", "bad \udc80 name")
    store.commit(store.load(), Decision(store.load(), (), (event,), (), 0))
    assert store.events(1) == [replace(event, reason="bad ? name")]


def test_a_store_from_a_newer_version_is_refused_and_left_alone(tmp_path):
    Store(tmp_path / "store.db").close()
    db = sqlite3.connect(tmp_path / "store.db")
    db.execute(f"PRAGMA user_version = {database.FORMAT + 1}")
    db.close()
    before = (tmp_path / "store.db").read_bytes()
    with pytest.raises(EbbtideError, match="from a newer ebbtide"):
        Store(tmp_path / "store.db")
    assert (tmp_path / "store.db").read_bytes() == before


def test_a_damaged_store_is_named(tmp_path):
    (tmp_path / "store.db").write_bytes(b"not a database" * 100)
    with pytest.raises(EbbtideError, match=r"cannot use the store .*store\.db: file is not a database"):
        Store(tmp_path / "store.db")


def test_one_cluster_has_one_lock_and_it_names_its_holder(state_dir):
    first, second = Folder(state_dir, "a"), Folder(state_dir, "a")
    first.lock()
    with pytest.raises(AlreadyRunningError, match=r"already has a controller: process \d+ on"):
        second.lock()
    assert second.holder().startswith("process")
    first.unlock()
    assert second.holder() is None
