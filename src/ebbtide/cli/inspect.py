"""`status`."""

import contextlib
import time
from dataclasses import asdict

from ebbtide.cli.common import AsJson, ClusterName, StateDir, plain_errors, print_json

_EVENTS = 8


def status(cluster: ClusterName = None, as_json: AsJson = False, state_dir: StateDir = None) -> None:
    """Show nodes, queue, cost and health, each with its reason."""
    from ebbtide.cli import view
    from ebbtide.cli.finding import find_cluster
    from ebbtide.config.schema import bare_spec
    from ebbtide.controller.status import describe
    from ebbtide.store.database import Store

    with plain_errors(as_json):
        folder, loaded = find_cluster(cluster, state_dir)
        # Looking at a cluster that never ran leaves no folder behind.
        with contextlib.closing(folder.open_store() if folder.has_store() else Store()) as store:
            spec = loaded.spec if loaded else bare_spec(folder.home.cluster)
            report = store.published() or describe(spec, store.load(), store, time.time())
            report |= {"controller": folder.holder(), "events": [asdict(e) for e in store.events(_EVENTS)]}
    if report["controller"] is None and report["nodes"]:
        problem = "none is running, so these nodes stay until `ebbtide run` or `ebbtide down`"
        report |= {"healthy": False, "problems": {"controller": problem}}
    if as_json:
        print_json(report)
    else:
        view.console().print(view.full_status(report, time.time()))
