"""The keys of a config file. `docs/configuration.md` says what each means."""

import hashlib
import math
import re
from importlib.metadata import entry_points
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from ebbtide.config import units
from ebbtide.config.node_type import CatalogConfig, NodeCount, NodeTypeConfig
from ebbtide.config.offerings import Shop, offerings_of
from ebbtide.config.sections import DEFAULT_BOOT_S, ProviderConfig, SchedulerConfig, Section, nearest, problem
from ebbtide.config.units import Count, Dollars, Duration, DurationOrAuto, Number
from ebbtide.model.spec import ClusterSpec, Limits, NodeType, Scaling

# Names become folders, tags and worker names.
NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"


def _name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise ValueError(
            f"{units.shown(text)} is no valid name: use up to 63 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit"
        )
    return text


Name = Annotated[str, AfterValidator(_name)]


class LimitsConfig(Section):
    min_nodes: NodeCount = 0
    max_nodes: Count | None = None
    cost_per_hour: Dollars | None = None
    total_cost: Dollars | None = None


class ScalingConfig(Section):
    interval: Annotated[Duration, Field(ge=0.05, le=3600)] = 1.0
    target_wait: Duration = 0.0
    idle_timeout: DurationOrAuto = None
    join_timeout: DurationOrAuto = None
    heartbeat_timeout: Annotated[Duration, Field(ge=1)] = 30.0
    initial_nodes: NodeCount = 0
    target_utilization: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    default_type: str | None = None
    launch_batch: Annotated[Count, Field(ge=1)] = 50
    max_pending: Annotated[Count, Field(ge=1)] = 500
    inertia: Annotated[Number, Field(le=0.9)] = 0.0
    spot_fallback: Annotated[Number, Field(le=1)] = 1.0

    def spec(self) -> Scaling:
        return Scaling(
            interval_s=self.interval,
            target_wait_s=self.target_wait,
            idle_timeout_s=self.idle_timeout,
            join_timeout_s=self.join_timeout,
            heartbeat_timeout_s=self.heartbeat_timeout,
            initial_nodes=self.initial_nodes,
            target_utilization=self.target_utilization,
            default_type=self.default_type,
            launch_batch=self.launch_batch,
            max_pending=self.max_pending,
            inertia=self.inertia,
            spot_fallback=self.spot_fallback,
        )


def adapter_config(kind: str, given: Any, context: Any = None) -> Any:
    """Check a `scheduler` or `provider` section against the schema of the adapter that it names."""
    given = {"type": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        return given
    installed = {point.name: point for point in entry_points(group=f"ebbtide.{kind}s")}
    if "type" not in given:
        raise problem(f"the key 'type' is missing; {nearest('', sorted(installed))}")
    name = str(given["type"])
    if name not in installed:
        raise problem(f"no {kind} {units.shown(name)} is installed; {nearest(name, sorted(installed))}", "type")
    return installed[name].load().model_validate(given, context=context)


class Config(Section):
    name: Name
    scheduler: SerializeAsAny[SchedulerConfig] | None = None
    provider: SerializeAsAny[ProviderConfig] | None = None
    catalog: CatalogConfig | None = None
    node_fee: Dollars = 0.0
    node_types: Annotated[dict[Name, NodeTypeConfig], Field(min_length=1)]
    limits: LimitsConfig = LimitsConfig()
    scaling: ScalingConfig = ScalingConfig()
    _node_types: dict[str, NodeType]

    @field_validator("catalog", mode="before")
    @classmethod
    def _just_a_file(cls, given: Any) -> Any:
        return {"file": given} if isinstance(given, str) else given

    @field_validator("scheduler", "provider", mode="before")
    @classmethod
    def _adapter(cls, given: Any, info: ValidationInfo) -> Any:
        return adapter_config(str(info.field_name), given, info.context)

    @model_validator(mode="after")
    def _consistent(self) -> "Config":
        default = self.scaling.default_type
        if default is not None and default not in self.node_types:
            message = f"there is no node type {default!r}; {nearest(default, self.node_types)}"
            raise problem(message, "scaling", "default_type")
        in_money = self.limits.cost_per_hour is not None or self.limits.total_cost is not None
        if self.provider and self.provider.paid and self._unbounded() and not in_money:
            raise problem("a paid provider needs a limit: max_nodes, cost_per_hour or total_cost", "limits")
        shop = Shop(self.catalog) if self.catalog else None
        boot_s = self.provider.default_boot_s() if self.provider else DEFAULT_BOOT_S
        self._node_types = {
            name: NodeType(tuple(offerings_of(name, given, shop, boot_s, self.node_fee)), given.min, _bound(given.max))
            for name, given in self.node_types.items()
        }
        return self

    def _unbounded(self) -> bool:
        return self.limits.max_nodes is None and any(t.max is None for t in self.node_types.values())

    def spec(self) -> ClusterSpec:
        limits = self.limits
        max_nodes = self.provider.default_max_nodes if self.provider and self._unbounded() else limits.max_nodes
        return ClusterSpec(
            self.name,
            self._node_types,
            Limits(limits.min_nodes, _bound(max_nodes), _bound(limits.cost_per_hour), _bound(limits.total_cost)),
            self.scaling.spec(),
            digest=hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16],
        )


def bare_spec(name: str) -> ClusterSpec:
    """For a cluster whose config is not at hand: enough to look at it, or to take it down."""
    return ClusterSpec(name, {}, Limits(), ScalingConfig().spec(), digest="")


def _bound(limit: float | None) -> float:
    return math.inf if limit is None else limit
