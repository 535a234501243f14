"""Ray's command line, for a node that may share its computer with the head and with other nodes.

Both changes apply to this process alone, which only starts Ray's own.
"""

import os
from typing import Any

from ebbtide.schedulers.ray.commands import LOOPBACK, STAY_ON_LOOPBACK


def _join_on_loopback() -> None:
    """The variable that keeps Ray's processes on loopback also makes `ray start` refuse to join a cluster."""
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    vars(services)["node_ip_address_from_perspective"] = lambda address=None: LOOPBACK


def _name_sockets_apart() -> None:
    """Ray takes the first name that is free, so of two nodes that start together one would crash."""
    from ray._private import node

    node_class: Any = node.Node
    prepare = node_class._prepare_socket_file

    def with_own_name(self: Any, socket_path: str | None, default_prefix: str) -> Any:
        # Cut short, because the whole path may have only about 100 characters.
        return prepare(self, socket_path, f"{default_prefix[:6]}-{os.getpid()}")

    node_class._prepare_socket_file = with_own_name


def main() -> None:
    from ray.scripts import scripts

    if STAY_ON_LOOPBACK.items() <= os.environ.items():
        _join_on_loopback()
    _name_sockets_apart()
    scripts.main()


if __name__ == "__main__":
    main()
