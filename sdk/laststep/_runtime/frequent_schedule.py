"""Tracks when a rank makes frequent saves, and what they cost. It does no I/O and reads no clock.

A frequent save goes only to memory and to a peer, and the store hears nothing of it. So the ranks
learn from their own collectives that one is protected. Halfway to the next frequent save, each rank
waits until its pod has given a peer a copy. A rank that completes a step after that *midpoint*
therefore knows that every pod has, and that older frequent saves may be deleted.
"""

from __future__ import annotations

import collections
import statistics
from dataclasses import dataclass

from laststep_common.protocol.messages import FrequentStatus, SaveResult

LEAST_PATIENCE_SECONDS = 1.0
"""How long a rank waits for the copy at least. It waits longer if its steps since have taken so."""
MOST_PATIENCE_SECONDS = 10.0
"""The limit of that wait, which has to be short beside a notice and the timeout of a collective."""
COST_SAMPLES = 5
LEAST_COST_SAMPLES = 2
"""How many saves are timed before their cost is reported, since the first warms up its buffers."""


@dataclass
class _Save:
    """The steps and times of one frequent save that the rank has made."""

    step: int
    midpoint: int
    began: float
    stall_seconds: float
    passed_midpoint: float | None = None
    is_copied: bool = False


class FrequentSchedule:
    """One rank's schedule of frequent saves. Its steps are the same on all ranks."""

    def __init__(self) -> None:
        self.fixed_steps: set[int] | None = None
        """The steps that take the place of any interval in a drill, whose result must repeat."""
        self.runs_ahead = False
        """Whether the rank counts steps that its device has yet to run, as with CUDA and JAX."""
        self._written_step = 0
        self._interval: int | None = None
        self._last_due: int | None = None
        self._due: int | None = None
        self._saves: collections.deque[_Save] = collections.deque(maxlen=3)
        self._costs: collections.deque[float] = collections.deque(maxlen=COST_SAMPLES)
        self._reported_step = 0
        """The step of the last save that the sidecar has been told of, or is about to be."""
        self._result: SaveResult | None = None

    def set_interval(self, step: int, interval: int | None) -> None:
        """Takes in the interval that a sync round has decided for the time from `step` on."""
        if interval != self._interval:
            since = step - (interval or 0) if self._last_due is None else self._last_due
            self._interval, self._due = interval, interval and max(step, since + interval)

    def next_step(self, step: int) -> int | None:
        """Returns the first step from `step` on at which a save or a midpoint is due, if any."""
        midpoints = (save.midpoint for save in self._saves if save.passed_midpoint is None)
        steps = (each for each in (self._due, *midpoints) if each is not None and each >= step)
        return min(steps, default=None)

    def is_settled(self, settled_step: int) -> bool:
        """Returns whether the sidecar, which is done up to `settled_step`, awaits no more."""
        return settled_step >= self._reported_step

    def patience(self, step: int, now: float) -> float:
        """Returns for how many seconds the rank waits at this step for its pod's copy."""
        if not (save := self._at_midpoint(step)):
            return 0.0
        return max(min(now - save.began, MOST_PATIENCE_SECONDS), LEAST_PATIENCE_SECONDS)

    def arrive(self, step: int, settled_step: int, now: float) -> bool:
        """Ends a step, after the wait that `patience` gives, and returns whether a save is due.

        `settled_step` must be 0 if the ranks have not waited, since they then learn nothing.
        """
        if save := self._at_midpoint(step):
            save.midpoint, save.passed_midpoint = step, now
            save.is_copied = settled_step >= save.step
        if self.fixed_steps:
            return step in self.fixed_steps
        if self._interval is None or step != self._due:
            return False
        if self._saves and self._saves[-1].step == self._last_due:
            self._costs.append(_cost(self._saves[-1], step, now))
        self._last_due, self._due = step, step + self._interval
        return True

    def _at_midpoint(self, step: int) -> _Save | None:
        """Returns the save whose midpoint is this step. A shorter interval brings that forward."""
        if not self._saves or (save := self._saves[-1]).passed_midpoint is not None:
            return None
        return save if step in (save.midpoint, self._due) else None

    def saved(self, step: int, began: float, now: float) -> None:
        """Records that the rank has started this step's frequent save, between the two times."""
        midpoint = step + -(-(self._interval or 1) // 2)
        self._saves.append(_Save(step, midpoint, began, now - began))
        self._reported_step = step

    def end_save(self, result: SaveResult) -> None:
        """Records how this rank's part of a frequent save has ended, or why it was skipped."""
        self._result = result
        self._written_step = self._written_step if result.error else result.save.step
        self._reported_step = max(self._reported_step, result.save.step)

    def status(self, step: int) -> FrequentStatus:
        """Returns what the sidecar needs to know, for a rank that has completed `step` steps."""
        if self.runs_ahead:  # only a save shows that the device has completed a step's collectives
            step = self._written_step
        copied = (save.step for save in self._saves if save.is_copied and step > save.midpoint)
        is_timed = len(self._costs) >= LEAST_COST_SAMPLES
        cost = statistics.median_low(self._costs) if is_timed else None
        return FrequentStatus(self._result, max(copied, default=0), cost)


def _cost(save: _Save, step: int, now: float) -> float:
    """Returns the seconds of training that a save has cost, when the next one is due at `step`.

    Its copy competes with the steps for the CPUs and the network, but only until the midpoint. So
    the steps after that show how long those before it would have taken.
    """
    if save.passed_midpoint is None or step == save.midpoint:
        return save.stall_seconds
    quiet_step = (now - save.passed_midpoint) / (step - save.midpoint)
    delay = save.passed_midpoint - save.began - quiet_step * (save.midpoint - save.step)
    return max(delay, save.stall_seconds)
