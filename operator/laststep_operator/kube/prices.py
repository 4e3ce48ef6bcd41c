"""Tells which kind of machine a Node is, what it costs, and how much of it a Pod reserves."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Self

from kubernetes.utils import parse_quantity
from pydantic import Field, ValidationError

from laststep_operator.api.values import Strict
from laststep_operator.kube import notice_sources
from laststep_operator.kube.notice_sources import Body
from laststep_operator.plan.objects import NodeKind, Resources

UNLABELED = "unlabeled"
"""The type of a node that lacks the label which names types."""


class Price(Strict):
    """The prices of one node of an instance type for an hour, where they are known."""

    spot: float | None = Field(None, ge=0, allow_inf_nan=False)
    on_demand: float | None = Field(None, ge=0, allow_inf_nan=False)


class PriceList(Strict):
    """The chart's value `cost`: the prices by instance type, and the label that names the type."""

    node_label: str = Field("node.kubernetes.io/instance-type", min_length=1)
    prices: dict[str, Price] = Field({})

    @classmethod
    def from_json(cls, text: str | None) -> Self:
        """Parses the JSON of `LASTSTEP_COST`, and raises `ValueError` if it is not valid."""
        try:
            return cls.model_validate_json((text or "").strip() or "{}")
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
            raise ValueError(f"LASTSTEP_COST is not valid: {'; '.join(faults)}") from None

    def kind_of(self, node: Body) -> NodeKind:
        """Returns a Node's instance type and capacity, with the prices that this list has."""
        name = (node["metadata"].get("labels") or {}).get(self.node_label) or UNLABELED
        capacity, price = notice_sources.capacity(node), self.prices.get(name, Price())
        paid = {"spot": price.spot, "on-demand": price.on_demand}.get(capacity)
        return NodeKind(name, capacity, paid, price.on_demand)


NO_PRICES = PriceList()


def allocatable(node: Body) -> Resources:
    """Returns the resources that a Node has for pods."""
    return _shared(_amounts(node.get("status", {}).get("allocatable")))


def requests(pod: Body) -> Resources:
    """Returns the resources that the scheduler reserves for a Pod."""
    spec = pod["spec"]
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            running += _requested(container)
        else:
            peak |= running + _requested(container)
    for container in spec.get("containers") or []:
        running += _requested(container)
    # Requests of the pod as a whole replace those of its containers.
    total = Counter({**(running | peak), **_requested(spec)})
    return _shared(total + _amounts(spec.get("overhead")))


def _requested(holder: Body) -> Counter[str]:
    return _amounts((holder.get("resources") or {}).get("requests"))


def _amounts(quantities: Mapping[str, str] | None) -> Counter[str]:
    return Counter({name: _thousandths(each) for name, each in (quantities or {}).items()})


@functools.lru_cache(maxsize=1024)
def _thousandths(quantity: str) -> int:
    return int(parse_quantity(quantity) * 1000)  # type: ignore[no-untyped-call]


def _shared(amounts: Counter[str]) -> Resources:
    """Returns the amounts above zero, as one object for all pods or nodes that have the same."""
    return _interned(tuple(sorted((+amounts).items())))


@functools.lru_cache(maxsize=1024)
def _interned(resources: Resources) -> Resources:
    return resources
