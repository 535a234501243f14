"""The `provider` section for local processes."""

from typing import ClassVar

from ebbtide.config.sections import Home, ProviderConfig
from ebbtide.config.units import Duration
from ebbtide.model.adapters import Provider


class LocalConfig(ProviderConfig):
    boot_delay: Duration = 0.0

    paid: ClassVar[bool] = False
    # With no limit at all, a long queue would start processes until the computer falls over.
    default_max_nodes: ClassVar[int | None] = 8

    def default_boot_s(self) -> float:
        return self.boot_delay + 3

    def build(self, home: Home) -> Provider:
        from ebbtide.providers.local.provider import LocalProvider

        return LocalProvider(home, self.boot_delay)
