"""A `SyncState` as its threads share it: the training thread, the link's, and a save's."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator

from laststep._resume_check import findings
from laststep._runtime.sync_state import SyncState
from laststep._telemetry import collectives
from laststep._telemetry.energy import Meter
from laststep._telemetry.metrics import Metrics
from laststep._telemetry.timing import TimeBreakdown
from laststep._telemetry.workload import Workload
from laststep.errors import UsageError
from laststep.train_state import TrainState
from laststep_common.protocol import messages
from laststep_common.protocol.connection import SidecarConnection
from laststep_common.protocol.messages import (
    Hello,
    RankOrders,
    RankStatus,
    Save,
    SaveResult,
    StepSeries,
)

FINDINGS_PATIENCE_SECONDS = 5.0


class RankSession:
    def __init__(self, step: int) -> None:
        self.index = int(os.environ.get("RANK", 0))
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.token = os.environ.get(messages.TOKEN_VARIABLE, "")
        self.rank = rank = SyncState(step)
        self.metrics = Metrics()
        self.train_state = TrainState(step=step)
        self._current_step = lambda: rank.step
        self.time_breakdown = TimeBreakdown(self._current_step)
        self._meter = Meter()
        self._workload: Workload | None = None
        # Guards `rank`. It is never held while saving or waiting, so a fence is always answered.
        self.lock = threading.Lock()
        self._changed = threading.Condition(self.lock)
        self._link: SidecarConnection[RankOrders] | None = None
        self._refusal: str | None = None
        self._pid = os.getpid()
        self._series: tuple[StepSeries, ...] = ()

    @property
    def alone(self) -> bool:
        """Outside a TrainingJob."""
        return self._link is None

    @property
    def connected(self) -> bool:
        """Whether the sidecar is there just now."""
        return self._link is not None and self._link.connected

    def connect(self, socket_path: str) -> None:
        self._link = SidecarConnection(
            socket_path,
            Hello(messages.VERSION, self.index, self.token),
            RankOrders,
            status=self._status,
            on_orders=self._hear,
            on_refusal=self._hear_refusal,
        )
        self._link.start()
        findings.noted.send = self._send_findings
        atexit.register(self._link.close)
        self._meter.start()  # after that, so that its last reading is still sent

    def watch_collectives(self) -> None:
        if not self.alone and self.world_size > 1:
            self._workload = collectives.watch(self.index, self.world_size, self._current_step)

    def wait_until(self, condition: Callable[[], bool], *, for_round: bool = False) -> None:
        """Call with the lock held. It is released while waiting, which has no time limit."""
        if condition():
            return
        self.rank.waiting = for_round
        try:
            if self._link:
                self._link.nudge()
            with self.time_breakdown.pause("stall") if for_round else contextlib.nullcontext():
                self._changed.wait_for(lambda: self._refusal is not None or condition())
        finally:
            self.rank.waiting = False
        if self._refusal is not None:
            raise UsageError(self._refusal)

    def wait_for_upload(self, save: Save) -> None:
        """Only while the sidecar is there to do it."""
        with self.lock:
            while self._link and self._link.connected:
                allowed = self.rank.orders.saves_allowed
                if allowed is None or save.ordinal < allowed:
                    return
                self._changed.wait(timeout=0.5)

    @contextlib.contextmanager
    def activity(self, name: str) -> Iterator[None]:
        rank = self.rank
        outer, step = rank.activity, rank.step
        rank.activity = name
        rank.beat += 1
        try:
            yield
        finally:
            if rank.activity != "done":
                rank.activity = "step" if outer == "startup" and rank.step > step else outer
            rank.beat += 1

    def deliver(self, result: SaveResult) -> None:
        if self._link is not None:
            with self.lock:
                self.rank.end_save(result)
            self._link.nudge()

    def publish_series(self, series: tuple[StepSeries, ...]) -> None:
        """Send the recorded steps to the sidecar at once, since the rank may be lost any moment."""
        if self._link is not None and series != self._series:
            self._series = series
            self._link.nudge()

    def _send_findings(self) -> None:
        """Wait for the sidecar's answer: what a process sends just before it ends can be lost."""
        changes = findings.noted.changes

        def is_heard() -> bool:
            heard = self.rank.orders.findings_heard
            return heard is None or heard.get(str(self.index), 0) >= changes

        if self._link and self._link.connected and os.getpid() == self._pid:
            self._link.nudge()
            with self.lock:
                self._changed.wait_for(is_heard, FINDINGS_PATIENCE_SECONDS)

    def _status(self) -> RankStatus:
        with self.lock:
            status = self.rank.status()
        work = self._workload.work if self._workload else None
        measures = dataclasses.replace(
            self.time_breakdown.read(), joules=self._meter.joules, work=(work,) if work else ()
        )
        return dataclasses.replace(
            status,
            metrics=self.metrics.latest(),
            not_finite_metrics=self.metrics.not_finite(),
            train_state=self.train_state.state_dict(),
            measures=measures,
            findings=findings.noted.changes,  # first, so that it never counts one that is missing
            edits=findings.noted.edits,
            differences=findings.noted.differences,
            series=self._series,
        )

    def _hear(self, orders: RankOrders) -> None:
        with self.lock:
            self.rank.apply_orders(orders)
            self._changed.notify_all()

    def _hear_refusal(self, refusal: str) -> None:
        with self.lock:
            self._refusal = refusal
            self._changed.notify_all()
