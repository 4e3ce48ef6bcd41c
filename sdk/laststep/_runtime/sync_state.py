"""A rank's side of the round protocol. No I/O, no clock and no lock: `Member` supplies those.

The rules, each of which keeps the ranks from splitting or deadlocking:

- A rank answers a round once, with a fence one past its count, and repeats that answer.
- It passes its fence only when the round is closed. No local timeout lifts it.
- It keeps every decided step, and the reasons that fall on one step make one save.
- A decision beyond the loop's end is never reached, and so is void.
- Every save result carries the stop that is still to come, if there is one.
- It leaves for an interruption only once that save is committed, and trains on if it fails.
- It repeats a save that ends the loop until that is committed.
- It saves unasked when it is a decided number of steps past its last save, so that timed saves go
  on while no round can be held.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys

from laststep_common.protocol.messages import (
    REASONS,
    Decision,
    End,
    RankOrders,
    RankStatus,
    Reason,
    Save,
    SaveResult,
    Stop,
    Vote,
)

RESULTS_PER_STATUS = 4
MAX_RETRY_SECONDS = 8.0


def retry_seconds(failures: int) -> float:
    """Return how long to wait before the last save is made again, after so many have failed."""
    return min(2.0 ** min(failures - 1, 10), MAX_RETRY_SECONDS)


class SyncState:
    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.next_check_step = 0
        """Below this count, a completed step needs nothing but counting."""
        self.total: int | None = None
        self.limit: int | None = None
        """A step that all ranks know to stop at, as in a drill."""
        self.end: End | None = None
        self.orders = RankOrders()
        self.vote: Vote | None = None
        self.stop: Stop | None = None
        self.stop_decided = False
        self.saves_begun = 0
        self.activity = "startup"
        self.beat = 0
        self.waiting = False
        self.wants: str | None = None
        self.supersedes = False
        """Whether the save of this step may have a timed save that is under way given up."""
        self._max_unsaved_steps: int | None = None
        self._saved_step = step
        self._decided: list[Decision] = []
        self._results: collections.deque[SaveResult] = collections.deque()

    def apply_orders(self, orders: RankOrders) -> None:
        before = self.orders
        if orders.version < before.version:
            return  # the store went back in time, and the attempt is about to be ended for it
        if orders.gate == "unknown":
            orders = dataclasses.replace(orders, gate=before.gate)
        self.orders = orders
        if before.gate == "closed" and orders.gate == "open" and orders.resume:
            self.step, self.end = orders.resume.step, orders.resume.end
            self._saved_step = self.step
            self.stop, self.stop_decided = orders.resume.stop, orders.resume.stop is not None
            if self.stop and self.stop.step <= self.step:
                self.end = "stop"
        for decision in orders.decisions:
            if decision.round > before.closed_rounds:
                self._keep(decision)
        if self.vote and self.vote.round <= orders.closed_rounds:
            self.vote = None
        if orders.open_round and self.vote is None:
            self.vote = Vote(orders.open_round, self.step + 1)
        while self._results and self._results[0].save.ordinal < orders.settled_saves:
            self._results.popleft()
        self.next_check_step = 0

    def _keep(self, decision: Decision) -> None:
        self._decided.append(decision)
        if decision.stop is not None and not self.stop_decided:
            self.stop, self.stop_decided = Stop(decision.step, decision.stop), True

    @property
    def fenced(self) -> bool:
        """Whether it must wait before it acts on its count."""
        at_fence = self.vote is not None and self.step >= self.vote.fence
        return at_fence or (self.orders.hold_at is not None and self.step >= self.orders.hold_at)

    def ask_to_stop(self, reason: str) -> None:
        # A rank that synchronises with this one may already be one step on, so two is the least
        # that does not depend on timing.
        self.stop = self.stop or Stop(self.step + 2, reason)

    @property
    def stop_answered(self) -> bool:
        """Whether the rank may train on: it has asked for no stop, or that stop is sure to hold.

        No round follows an interruption, so the stop then travels in the save's result.
        """
        interrupting = any(decision.interrupts for decision in self._decided)
        return self.stop is None or self.stop_decided or interrupting

    def arrive(self, *, manual: bool = False) -> tuple[Save | None, bool]:
        """Act on a completed step: the save that is due, and whether `manual` is its only reason.

        Call it once a step, when not `fenced`.
        """
        here = [decision for decision in self._decided if decision.step == self.step]
        self._decided = [decision for decision in self._decided if decision.step > self.step]
        reasons: set[Reason] = {decision.reason for decision in here if decision.saves}
        self.supersedes = any(decision.supersedes for decision in here)
        if here:
            self._max_unsaved_steps = here[-1].max_unsaved_steps
        stopping = self.stop and self.stop_decided and self.step >= self.stop.step
        if stopping or self.step == self.limit:
            self.end = "stop"
            reasons.add("stop")
        elif self.total is not None and self.step >= self.total:
            self.end = "total"
            reasons.add("final")
        else:
            self.end = None
        if self.orders.every_steps and self.step % self.orders.every_steps == 0:
            reasons.add("periodic")
        if self._unasked_step is not None and self.step >= self._unasked_step:
            reasons.add("periodic")
        only_manual = manual and not reasons
        if manual:
            reasons.add("manual")
        save = None
        if reasons:
            if not only_manual:  # the script's own may be discarded for not being the best
                self._saved_step = self.step
            interrupts = any(decision.interrupts for decision in here)
            save = self.begin_save(min(reasons, key=REASONS.index), interrupts)
        self.next_check_step = self._next_check_step()
        return save, only_manual

    @property
    def _unasked_step(self) -> int | None:
        """The step of the next save, unless something else calls for one before it."""
        return self._max_unsaved_steps and self._saved_step + self._max_unsaved_steps

    def _next_check_step(self) -> int:
        every = self.orders.every_steps
        steps = [
            self.total,
            self.orders.hold_at,
            self.vote and self.vote.fence,
            self.stop and self.stop.step,
            self._unasked_step,
            every and (self.step // every + 1) * every,
            *(decision.step for decision in self._decided),
        ]
        return 0 if self.end else min((s for s in steps if isinstance(s, int)), default=sys.maxsize)

    def finish(self, end: End) -> Save:
        self.end, self.next_check_step = end, 0
        return self.begin_save("final")

    def begin_save(self, reason: Reason, interrupts: bool = False) -> Save:
        self.saves_begun += 1
        return Save(self.saves_begun - 1, self.step, reason, interrupts, self.end)

    def repeat(self, save: Save) -> Save:
        """Begin the save that takes the place of a failed one."""
        return self.begin_save(save.reason, save.interrupts)

    def end_save(self, result: SaveResult) -> None:
        """Results queue until they are settled, however long the store is away."""
        if not self.settled(result.save):
            self._results.append(result)

    def settled(self, save: Save) -> bool:
        return save.ordinal < self.orders.settled_saves

    def _results_to_send(self) -> tuple[SaveResult, ...]:
        """Return the oldest results, and the next that a sidecar which uploads has yet to hear."""
        results = iter(self._results)
        oldest = tuple(itertools.islice(results, RESULTS_PER_STATUS))
        if not (first := self.orders.results_from):
            return oldest
        unheard = (result for result in results if result.save.ordinal >= first)
        return (*oldest, *itertools.islice(unheard, RESULTS_PER_STATUS))

    def status(self) -> RankStatus:
        unsettled = self.saves_begun > self.orders.settled_saves
        return RankStatus(
            begun=self.orders.gate == "open",
            step=self.step,
            total=self.total,
            activity=self.activity,
            beat=self.beat + self.step,
            waiting=self.waiting and (self.fenced or self.vote is not None),
            heard=self.orders.version,
            vote=self.vote,
            stop=None if self.stop_decided else self.stop,
            saves_begun=self.saves_begun,
            results=self._results_to_send(),
            wants=self.wants,
            ended_at=self.step if self.end and unsettled else None,
            saves_unasked=True,
        )
