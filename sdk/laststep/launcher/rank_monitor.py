"""Watches the ranks of a launcher such as torchrun from inside it, in place of its own logic."""

from __future__ import annotations

import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping
from typing import NoReturn

from laststep_common import process_tree
from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE

NOTICE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Longer than the operator gives an interrupted script's `finally` blocks.
CLEANUP_SECONDS = 15.0
POLL_SECONDS = 0.1


class RanksEnded(BaseException):
    """An exception that ends a launcher's wait after its ranks have failed or been signalled.

    `code` is the ranks' exit code, with which that launcher then exits.
    """

    def __init__(self, code: int) -> None:
        self.code = code


class RankMonitor:
    """Forwards signals to this process's ranks, and handles their failures.

    `pids` has the pid of each rank, which is a child of this process, by its local rank.
    """

    def __init__(self, pids: Mapping[int, int]) -> None:
        self._running = dict(pids)
        self._failure: int | None = None
        self._kill_at = math.inf
        self._signalled = False
        handlers: dict[int, Callable[..., None]] = dict.fromkeys(
            NOTICE_SIGNALS, self._forward_signal
        )
        handlers[signal.SIGABRT] = self._on_sigabrt  # only the ranks print their stacks
        for number, handler in handlers.items():
            signal.signal(number, handler)
        process_tree.become_relay()

    def _forward_signal(self, number: int, _: object) -> None:
        self._signalled = True
        for pid in list(self._running.values()):
            process_tree.send(process_tree.find_ranks(pid), number)

    def _on_sigabrt(self, *_: object) -> None:
        self._signalled = True

    def have_succeeded(self) -> bool:
        """Polls the ranks, and returns `True` once all have exited with code 0.

        It returns `False` while ranks run. If one has failed, it kills the rest and raises
        `RanksEnded`. After a forwarded signal, it lets all ranks exit by themselves and then
        raises the same.
        """
        for local_rank, pid in list(self._running.items()):
            if (code := _exit_code(pid)) is not None:
                del self._running[local_rank]
                # A signal is never the consequence of a peer's end.
                if code and (self._failure is None or code < 0 < self._failure):
                    self._record_failure(code)
        if self._running and (self._signalled or time.monotonic() < self._kill_at):
            return False
        if self._failure is None and not self._signalled:
            return True
        process_tree.send(self._running.values(), signal.SIGKILL)
        raise RanksEnded(self._failure or 0)

    def _record_failure(self, code: int) -> None:
        """Records a rank's exit code, and sets the time at which the other ranks are killed."""
        self._failure = code
        self._kill_at = time.monotonic() + CLEANUP_SECONDS * (code == INTERRUPTED_EXIT_CODE)


def _exit_code(pid: int) -> int | None:
    """Returns a child's exit code, negative for a signal, or `None` while the child runs.

    The process is left for its `Popen` to reap.
    """
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if ended is None:
        return None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def exit_like_a_rank(code: int) -> NoReturn:
    """Ends this process as its rank ended: with the same exit code, or by the same signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)
