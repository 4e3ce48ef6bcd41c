"""Carries reported metrics to a logger, without the training thread ever waiting for it."""

from __future__ import annotations

import atexit
import collections
import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from laststep._telemetry.metrics import is_being_captured, snapshot, to_float
from laststep.loggers import Logger
from laststep_common.log_once import LogOnce

log = logging.getLogger("laststep")

SECONDS_BETWEEN_VALUES = 0.1
DRAIN_SECONDS = 0.1
MAX_WAITING_STEPS = 10_000
CLOSE_SECONDS = 8.0
REOPEN_SECONDS = 60.0


class LoggerQueue:
    """Passes the metrics of `job.report` to one logger, such as TensorBoard, on its own thread.

    Each metric has its own rate limit, so that a rare one is never lost among frequent ones. The
    callback `unfinished` returns whether training is still incomplete, which the logger is told
    when it is closed.
    """

    def __init__(
        self,
        logger: Logger,
        run: str,
        current_step: Callable[[], int],
        unfinished: Callable[[], bool],
    ) -> None:
        self._logger, self._current_step, self._unfinished = logger, current_step, unfinished
        self._opening = (run, current_step())
        self._waiting: collections.deque[tuple[int, dict[str, Any]]] = collections.deque(
            maxlen=MAX_WAITING_STEPS
        )
        self._taken_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="laststep-log", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def offer(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Queues a step's metrics for the logger, dropping values that come too fast.

        Each metric is taken at most once every `SECONDS_BETWEEN_VALUES`.
        """
        now = time.monotonic()
        for name, value in metrics.items():
            is_due = now - self._taken_at.get(name, -math.inf) >= SECONDS_BETWEEN_VALUES
            if is_due and not is_being_captured(value):
                self._taken_at[name] = now
                with self._lock:
                    if not self._waiting or self._waiting[-1][0] != step:
                        self._waiting.append((step, {}))
                    self._waiting[-1][1][name] = snapshot(value)

    def close(self) -> None:
        """Has the queued metrics logged and the logger closed, and waits a few seconds for that."""
        if not self._closing.is_set():
            self._closing.set()
            self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        while True:
            try:
                self._logger.open(*self._opening)
                break
            except Exception:
                log.exception("a logger cannot be opened; training goes on")
                if self._closing.wait(REOPEN_SECONDS):
                    return
        atexit.register(self.close)  # again, to come before any exit hook of the logger's own
        self._drain()
        self._logger.close(self._unfinished())

    def _drain(self) -> None:
        """Passes queued steps to the logger until the queue is closed."""
        log_once = LogOnce(log)
        while True:
            closing = self._closing.wait(DRAIN_SECONDS)
            while entry := self._next(closing):
                step, metrics = entry
                try:
                    self._logger.log(step, {name: to_float(v) for name, v in metrics.items()})
                    log_once.reset()
                except Exception:
                    log_once.exception("log", "a logger failed at step %d; training goes on", step)
            if closing:
                return

    def _next(self, closing: bool) -> tuple[int, dict[str, Any]] | None:
        """Pops the oldest queued step and its metrics, or returns `None` if no step is ready.

        The current step is held back, since the script may report more for it, unless the queue is
        `closing`.
        """
        with self._lock:
            ready = self._waiting and (closing or self._waiting[0][0] < self._current_step())
            return self._waiting.popleft() if ready else None
