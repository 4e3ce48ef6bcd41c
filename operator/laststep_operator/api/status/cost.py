"""Defines `status.cost`, which adds up a job's time on each kind of node, and the price of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self, get_args

from pydantic import Field

from laststep_operator.api.values import Model

Use = Literal["training", "overhead", "preemptions", "spares"]
"""The purposes for which a job holds nodes."""
USES: tuple[Use, ...] = get_args(Use)
NEEDED_ON_DEMAND: tuple[Use, ...] = ("training", "overhead")
"""The uses that the job would also have on nodes that are never taken away."""
WORKERS = "workers"
"""The key in `NodeUsage.held` for the pods whose use follows from what the job is doing."""

Capacity = Literal["spot", "on-demand", "unknown"]

MAX_KINDS = 24
OTHER_KINDS = "(other)"
"""The type under which the kinds of node beyond `MAX_KINDS` are counted, without a price."""
_HOUR = 3600


class NodeUsage(Model):
    """Adds up a job's time and cost on one kind of node."""

    type: str = Field(description="The nodes' instance type.")
    capacity: Capacity = Field(description="Whether the nodes are spot or on-demand machines.")
    price: float | None = Field(None, description="The last known price of a node for an hour.")
    on_demand_price: float | None = Field(
        None, description="The last known price of an on-demand node of this type for an hour."
    )
    held: dict[str, float] = Field(
        {}, description="How many of these nodes the job held at `until`, by purpose."
    )
    seconds: dict[str, float] = Field(
        {}, description="The node-seconds by use: training, overhead, preemptions and spares."
    )
    cost: dict[str, float] = Field({}, description="What those seconds cost, by use.")
    on_demand_cost: float = Field(
        0.0, description="What the seconds of training and overhead would have cost on demand."
    )

    def after(self, elapsed: Mapping[Use, float]) -> Self:
        """Returns the usage after the job has kept its nodes for more time.

        `elapsed` has that time in seconds, divided by what the job's workers were doing.
        """
        seconds, cost, on_demand = dict(self.seconds), dict(self.cost), self.on_demand_cost
        for use in USES:
            more = self.held.get(WORKERS, 0.0) * elapsed.get(use, 0.0)
            more += self.held.get(use, 0.0) * sum(elapsed.values())
            if not more:
                continue
            seconds[use] = round(seconds.get(use, 0.0) + more, 6)
            if self.price is not None:
                cost[use] = round(cost.get(use, 0.0) + more * self.price / _HOUR, 9)
            if self.on_demand_price is not None and use in NEEDED_ON_DEMAND:
                on_demand = round(on_demand + more * self.on_demand_price / _HOUR, 9)
        return self.model_copy(
            update={"seconds": seconds, "cost": cost, "on_demand_cost": on_demand}
        )

    def repriced(self, price: float | None, on_demand_price: float | None) -> Self:
        """Returns the usage with all its past time valued at each price that is not None."""
        fields: dict[str, object] = {}
        if price is not None:
            cost = {use: round(each * price / _HOUR, 9) for use, each in self.seconds.items()}
            fields |= {"price": price, "cost": cost}
        if on_demand_price is not None:
            needed = sum(self.seconds.get(use, 0.0) for use in NEEDED_ON_DEMAND)
            total = round(needed * on_demand_price / _HOUR, 9)
            fields |= {"on_demand_price": on_demand_price, "on_demand_cost": total}
        return self.model_copy(update=fields)


class Cost(Model):
    """Adds up the node time that the job has used until `until`, and the price of it."""

    until: datetime = Field(description="The time up to which the node time has been counted.")
    current: Use = Field(description="The use to which the workers' time since then belongs.")
    incomplete: bool = Field(
        False, description="Whether the job had already run when the counting began."
    )
    nodes: list[NodeUsage] = Field(
        [],
        description=f"One entry for each kind of node. Kinds beyond the first {MAX_KINDS} share "
        "one entry, which has no price.",
    )

    def at(self, now: float) -> list[NodeUsage]:
        """Returns the usage of each kind of node up to `now`, or up to the job's end."""
        elapsed = {self.current: max(now - self.until.timestamp(), 0.0)}
        return [each.after(elapsed) for each in self.nodes]


@dataclass(frozen=True)
class Bill:
    """The sums over all kinds of node. A sum is None if any price that it needs is unknown."""

    by_use: dict[Use, float] | None
    on_demand: float | None

    @classmethod
    def of(cls, usages: Iterable[NodeUsage]) -> Self:
        """Returns the sums of the given usages."""
        used = [each for each in usages if each.held or each.seconds]
        by_use = {use: sum(each.cost.get(use, 0.0) for each in used) for use in USES}
        on_demand = sum(each.on_demand_cost for each in used)
        return cls(
            by_use if all(each.price is not None for each in used) else None,
            on_demand if all(each.on_demand_price is not None for each in used) else None,
        )

    @property
    def total(self) -> float | None:
        """What the job has cost."""
        return None if self.by_use is None else sum(self.by_use.values())

    @property
    def saved(self) -> float | None:
        """How much less the job has cost than on demand. It is negative if it has cost more."""
        total = self.total
        return None if total is None or self.on_demand is None else self.on_demand - total
