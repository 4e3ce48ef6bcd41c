"""Decides how many steps lie between two frequent saves. It does no I/O.

The ranks measure what such a save costs, and the sidecars how long its copy to a peer takes. Only a
sync round can change the interval, so it is chosen with a margin and kept while it still fits.
"""

import math
from collections.abc import Sequence

from laststep_store.schema.records import Policy, Report

FIRST_SECONDS = 2.0
"""The time between frequent saves until they have been measured."""
RETRY_SECONDS = 30.0
"""The least time between them while some worker cannot make or copy them."""
LEAST_OF_BUDGET = 0.1
"""The part of the budget that is left to them, however much the ranks spend on rescues."""
MARGIN = 1.3
MAX_EXCESS = 1.5
"""By what factor the interval may be longer than a newly chosen one would be."""


def interval(
    policy: Policy, reports: Sequence[Report], step_seconds: float | None, current: int | None
) -> int | None:
    """Returns the steps between frequent saves, or `None` if the job is to make none.

    `current` is the interval that the ranks follow now, and is returned if it still fits.
    """
    measured = [report.frequent for report in reports if report.frequent]
    if not policy.frequent_budget or len(measured) < len(reports):
        return None
    if not step_seconds:  # a coordinator that has just restarted knows no speed yet
        return current
    costs = [each.cost_seconds for each in measured if each.cost_seconds is not None]
    # The copy must end by the midpoint, which at an interval of one step is the next save.
    copy_steps = max(each.copy_seconds for each in measured) / step_seconds
    for_rescues = max((each.rescue.time_share for each in reports if each.rescue), default=0.0)
    budget = max(policy.frequent_budget - for_rescues, LEAST_OF_BUDGET * policy.frequent_budget)
    least = max(
        max(costs) / budget / step_seconds if costs else 0,
        0 if costs else FIRST_SECONDS / MARGIN / step_seconds,
        copy_steps if copy_steps <= 1 else 2 * copy_steps,
        RETRY_SECONDS / MARGIN / step_seconds if any(each.problem for each in measured) else 0,
    )
    wanted = max(math.ceil(MARGIN * least), 1)
    return current if current and least <= current <= MAX_EXCESS * wanted else wanted
