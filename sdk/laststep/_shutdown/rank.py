"""Defers a rank's SIGTERM until the rank exits, if the whole pod is terminating."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import signal
import stat
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any

from laststep.launcher import pod_sigterm

# `signal.signal` calls into this module, so replacing its functions also reaches code that has
# imported that function by name.
_signal: Any = sys.modules["_signal"]
_set_handler, _get_handler = _signal.signal, _signal.getsignal
_SIGACTION_BYTES = 256  # more than a `struct sigaction` takes on any platform


def hold_sigterm() -> None:
    """Installs the handler that defers a pod's SIGTERM, so that the rank lives to save.

    Call it once the rank has work to lose. It does nothing on any thread but the main thread.
    """
    if threading.current_thread() is threading.main_thread() and _signal.signal is _set_handler:
        _Guard().install()


class _Guard:
    """Intercepts a rank's SIGTERM, and holds it back while the whole pod is terminating.

    Any other SIGTERM goes to the script's own handler. The script can still set that handler with
    `signal.signal`, without removing this guard.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._handler: Any = None
        # Compiled code, such as JAX's preemption service, sets handlers that Python cannot see.
        self._action = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._installed = self._held = False

    def install(self) -> None:
        """Installs laststep's SIGTERM handler, so that the script cannot replace it by accident.

        `signal.signal` and `signal.getsignal` are patched to set and return the script's own
        handler, which laststep's handler calls.
        """
        self._take_over()
        _signal.signal, _signal.getsignal = self._set, self._get
        self._installed = True
        os.register_at_fork(after_in_child=self._uninstall)
        atexit.register(self._run_held_handler)

    def _uninstall(self) -> None:
        if self._installed:
            self._installed = self._held = False
            _signal.signal, _signal.getsignal = _set_handler, _get_handler
            self._hand_back()

    def _take_over(self) -> None:
        """Installs laststep's SIGTERM handler, and keeps the one that it replaces to call later."""
        self._libc.sigaction(int(signal.SIGTERM), None, self._action)
        self._handler = _get_handler(signal.SIGTERM)
        # An ignored signal needs no guard, and programs that the rank starts inherit the choice.
        if self._handler != signal.SIG_IGN:
            _set_handler(signal.SIGTERM, self._on_sigterm)

    def _hand_back(self) -> None:
        """Puts the script's SIGTERM handler back in place of laststep's."""
        default = self._handler is None  # set before Python started
        _set_handler(signal.SIGTERM, _signal.SIG_DFL if default else self._handler)
        self._libc.sigaction(int(signal.SIGTERM), self._action, None)

    def _set(self, number: int, handler: Any) -> Any:
        if number != signal.SIGTERM:
            return _set_handler(number, handler)
        previous = self._handler
        _set_handler(number, handler)
        self._take_over()
        return previous

    def _get(self, number: int) -> Any:
        return self._handler if number == signal.SIGTERM else _get_handler(number)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        """Handles a SIGTERM: defers it until the exit if the whole pod is terminating.

        The sign of that is that the launcher has had a SIGTERM too. Otherwise the script's handler
        runs, or the process dies as usual.
        """
        if launcher := pod_sigterm.terminating_launcher():
            self._held = True
            _write_to_launcher(launcher)
        elif callable(self._handler):
            self._handler(number, frame)
        else:
            self._hand_back()
            # It is blocked in a rank that `multiprocessing` has started.
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._take_over()

    def _run_held_handler(self) -> None:
        """Calls the script's SIGTERM handler at the process's exit, if a SIGTERM was deferred.

        By then the rank has saved, so a handler that exits can no longer lose any work.
        """
        if self._held and callable(self._handler):
            with contextlib.suppress(SystemExit):
                self._handler(int(signal.SIGTERM), sys._getframe())


def _write_to_launcher(launcher: int) -> None:
    """Reconnects stdout and stderr to the launcher, if they are piped to a program such as `tee`.

    `launcher` is the launcher's pid.
    """
    # A program such as `tee` dies of the signal, which would break the next `print`.
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            status = os.fstat(stream)
            if stat.S_ISFIFO(status.st_mode):
                descriptor = _open_output_pipe(launcher, status.st_ino, stream)
                os.dup2(descriptor, stream)
                os.close(descriptor)


def _open_output_pipe(launcher: int, inode: int, stream: int) -> int:
    """Returns a descriptor to replace stdout or stderr (`stream`) that will outlive a SIGTERM.

    `inode` identifies the pipe that the stream writes to now. If the launcher (a pid) reads that
    pipe, it is kept. Otherwise the result is the launcher's own stream or, failing that,
    `/dev/null`.
    """
    folder = Path(f"/proc/{launcher}/fd")
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            with contextlib.suppress(OSError):
                if path.readlink().name == f"pipe:[{inode}]":
                    return os.dup(stream)
        return os.open(folder / str(stream), os.O_WRONLY | os.O_APPEND)
    return os.open(os.devnull, os.O_WRONLY)
