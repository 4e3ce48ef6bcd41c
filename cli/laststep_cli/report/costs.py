"""Reads the prices on the command line, and values a job's node time at them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from laststep_cli.terminal import CommandError
from laststep_operator.api.status.cost import OTHER_KINDS, NodeUsage


@dataclass(frozen=True)
class Prices:
    """The prices of a node for an hour, by instance type, that replace those in a job's status."""

    spot: Mapping[str, float] = field(default_factory=dict)
    on_demand: Mapping[str, float] = field(default_factory=dict)

    def applied_to(self, usage: NodeUsage) -> NodeUsage:
        """Returns the usage with all its time valued at these prices, where they cover its type."""
        if usage.type == OTHER_KINDS:
            return usage
        paid = {"spot": self.spot, "on-demand": self.on_demand}.get(usage.capacity, {})
        return usage.repriced(paid.get(usage.type), self.on_demand.get(usage.type))


NO_PRICES = Prices()


def parse_prices(flag: str, values: Iterable[str]) -> dict[str, float]:
    """Parses a flag's values of the form `TYPE=PRICE`, or raises `CommandError`."""
    prices = {}
    for value in values:
        name, _, number = value.partition("=")
        try:
            prices[name] = float(number)
        except ValueError:
            prices[name] = math.nan
        if not name or not 0 <= prices[name] < math.inf:
            raise CommandError(
                f"{flag} takes an instance type and the price of a node for an hour, "
                f"as in p5.48xlarge=21.5, not {value!r}"
            )
    return prices


def money(amount: float | None) -> str:
    """Formats an amount, so that neither an unknown nor a small one reads as zero."""
    if amount is None:
        return "unknown"
    return f"{amount:.4f}" if 0.00005 <= abs(amount) < 0.1 else f"{amount:z,.2f}"
