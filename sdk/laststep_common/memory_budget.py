"""Decides how many bytes a pod's memory tier may hold. This module does no I/O."""

from __future__ import annotations

from dataclasses import dataclass

from laststep_common.host_memory import Budget
from laststep_common.protocol.messages import MemoryBudget

RESERVE = 0.1
"""The share of every memory limit that the tier leaves free."""
RESERVE_BEFORE_TRAINING = 0.5
"""The share that stays free for a script that has yet to fill its optimizer and start workers."""
SMALL_TIER_BYTES = 64 << 20
"""A tier of up to this size need only leave `RESERVE` free, even before training."""
_BOOKKEEPING_BYTES = 1 << 20
_REPORT_STEPS = 32


@dataclass(frozen=True)
class Usage:
    """One measurement of a pod's memory, in bytes."""

    limits: tuple[Budget, ...]
    """The limits of the node and of the container's cgroups. There is at least one."""
    held: int
    """The size of the tier's files."""
    space: int
    """How much more the tier may take of its file system. It is negative if it has too much."""
    earlier_peak: int = 0
    """The `peak` of the measurement before this one."""

    @property
    def tightest(self) -> Budget:
        """The lowest limit."""
        return min(self.limits, key=lambda each: each.limit)

    @property
    def peak(self) -> int:
        """The most that everything but the tier has ever used of the lowest limit."""
        return max(self.earlier_peak, self.tightest.limit - self.tightest.free - self.held)


def budget(usage: Usage, training: bool = True) -> int:
    """Returns how many bytes the tier may hold in all.

    `training` says whether the pod's ranks have trained a step, so that their peak use is known.
    """
    limit = usage.tightest.limit
    # Other pods share the wider limits, and their past use says little about what is to come.
    now = (usage.held + each.free - RESERVE * each.limit for each in usage.limits)
    allowed = min(limit - usage.peak - RESERVE * limit, usage.held + usage.space, *now)
    if not training:
        cautious = limit - usage.peak - RESERVE_BEFORE_TRAINING * limit
        allowed = min(allowed, max(cautious, SMALL_TIER_BYTES))
    return max(int(allowed), 0)


def report(usage: Usage, training: bool, last: MemoryBudget | None) -> MemoryBudget:
    """Returns the budget for the launcher's status, which is `last` unless much has changed.

    Each change of the status is a write to etcd, so small changes are ignored.
    """
    limit, exact = usage.tightest.limit, budget(usage, training)
    step = max(min(limit, usage.held + usage.space) // _REPORT_STEPS, 1 << 20)
    step = 1 << step.bit_length() - 1
    rounded = exact - exact % step
    if last and last.limit == limit and abs(exact - last.budget) < max(2 * step, exact // 8):
        rounded = last.budget
    # A script that is starting is meant to grow into the larger reserve, so that one is not used.
    allowed = budget(usage) - (usage.held // 16 if last and last.exceeded else 0)
    return MemoryBudget(limit, rounded, exceeded=usage.held > max(allowed, _BOOKKEEPING_BYTES))
