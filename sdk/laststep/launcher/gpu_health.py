"""Asks NVML whether the pod's GPUs are fit for another attempt, after its ranks have failed.

A child process asks, because a call into a failing driver may never return, and could then keep the
launcher from exiting. Neither the launcher nor the fork server ever starts NVML for this.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import time
from collections.abc import Callable

from laststep_common import nvml, process_tree
from laststep_common.protocol.messages import MAX_TEXT_LENGTH

ANSWER_SECONDS = 20.0
"""How long the driver may take to answer, before its silence counts as a fault of the node."""


@functools.cache
def has_nvml() -> bool:
    """Returns whether the container has NVML. Loading the library does not call the driver."""
    try:
        ctypes.CDLL(nvml.LIBRARY)
    except OSError:
        return False
    return True


class GpuHealth:
    """Runs one check of the GPUs at a time. No method waits, and the launcher reaps the child."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.problem: str | None = None
        """What the last check has found wrong, or `None`."""
        self.pid: int | None = None
        """The process that asks NVML, until it has answered or been given up."""
        self._clock = clock
        self._answer = -1
        self._deadline = 0.0

    def start(self) -> None:
        """Starts a check, if the container has NVML."""
        if not has_nvml():
            return
        self._answer, sink = os.pipe()
        os.set_blocking(self._answer, False)
        try:
            command = [sys.executable, "-I", "-S", nvml.__file__]
            process = process_tree.spawn(command, os.environ, (sink, 2))
        except OSError:
            os.close(self._answer)
            return
        finally:
            os.close(sink)
        process.returncode = 0  # so that `Popen` leaves the reaping to the launcher
        self.pid, self._deadline = process.pid, self._clock() + ANSWER_SECONDS

    def poll(self) -> None:
        """Takes in the answer of a running check, or gives the check up if it is overdue."""
        if self.pid is None:
            return
        with contextlib.suppress(BlockingIOError):
            self._finish(os.read(self._answer, MAX_TEXT_LENGTH).decode(errors="replace") or None)
            return
        if self._clock() >= self._deadline:
            self.cancel()
            self.problem = f"the GPU driver has not answered for {ANSWER_SECONDS:g} s"

    def cancel(self) -> None:
        """Kills the check, if one is running."""
        if self.pid is not None:
            process_tree.send([self.pid], signal.SIGKILL)
            self._finish(None)

    def _finish(self, problem: str | None) -> None:
        os.close(self._answer)
        self.pid, self.problem = None, problem
