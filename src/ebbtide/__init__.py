"""ebbtide, a cluster autoscaler.

The names exported here are the public API. Every submodule is internal and may change in any release.
"""

from typing import TYPE_CHECKING

from ebbtide.model.errors import AlreadyRunningError, ConfigError, EbbtideError

if TYPE_CHECKING:
    from ebbtide.api import Cluster

__all__ = ["AlreadyRunningError", "Cluster", "ConfigError", "EbbtideError"]


def __getattr__(name: str) -> object:
    # Cluster pulls in Dask, which the command line should not wait for.
    if name == "Cluster":
        from ebbtide.api import Cluster

        return Cluster
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
