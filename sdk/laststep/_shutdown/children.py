"""Keeps a rank's `multiprocessing` children, such as DataLoader workers, alive at a pod's SIGTERM.

A signal handler would not do: PyTorch replaces it in DataLoader workers, and a Python handler does
not learn who sent the signal. So a child starts with SIGTERM blocked, and a thread receives it with
the sender's pid. That thread drops a SIGTERM that is meant for the whole pod, and delivers any
other.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib
import multiprocessing.popen_fork
import multiprocessing.process
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from laststep.launcher import pod_sigterm

STUCK_SECONDS = 2.0
"""How long `terminate()` gives a child to handle SIGTERM, which needs the GIL, before SIGKILL."""

_SIGTERM = {signal.SIGTERM}
_STARTER = "_laststep_starter"
_LOADER_WORKER_NAME = "pt_data_worker"
_POLL_SECONDS = 0.02
_shielded_pid: int | None = None
_starting = threading.local()


@functools.cache
def shield() -> None:
    """Patches `multiprocessing` so that the children started from now on ignore a pod's SIGTERM."""
    process: Any = multiprocessing.process.BaseProcess
    process.start = _blocking_sigterm(process.start)
    process._bootstrap = _receiving_sigterm(process._bootstrap)
    handle: Any = multiprocessing.popen_fork.Popen  # the other start methods derive from it
    handle.terminate = _killing_if_stuck(handle.terminate)
    popen: Any = subprocess.Popen
    popen._execute_child = _unblocking_sigterm(popen._execute_child)
    os.register_at_fork(after_in_child=_unblock_in_plain_fork)


class _Starter:
    """The pid of the process that starts a `multiprocessing` child, stored on the `Process`.

    It is an object so that, with the `spawn` method, unpickling it in the child calls `shield`
    there too. The child then also survives a SIGTERM to the whole pod.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        shield()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Starter, (self.pid,)


@contextlib.contextmanager
def _signal_mask(how: int) -> Iterator[None]:
    """Blocks or unblocks SIGTERM, as `how` says, for this thread within the block."""
    before = signal.pthread_sigmask(how, _SIGTERM)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _blocking_sigterm(start: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Process.start` so that the child begins with SIGTERM blocked."""

    @functools.wraps(start)
    def start_blocked(process: Any) -> None:
        setattr(process, _STARTER, _Starter(os.getpid()))
        method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
        if method in ("spawn", "forkserver"):
            # These methods start it in any case, and starting it unblocks SIGTERM.
            importlib.import_module("multiprocessing.resource_tracker").ensure_running()
        _starting.active = True
        try:
            with _signal_mask(signal.SIG_BLOCK):  # all of the child's threads inherit the mask
                start(process)
        finally:
            _starting.active = False

    return start_blocked


def _receiving_sigterm(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """Wraps the child's entry point so that it first starts the thread that receives SIGTERM."""

    @functools.wraps(bootstrap)
    def receive_and_run(process: Any, *arguments: Any, **keywords: Any) -> int:
        global _shielded_pid
        _starting.active = False  # a forked child is still inside `start`
        if starter := getattr(process, _STARTER, None):
            _shielded_pid = os.getpid()
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGTERM)  # a fork server may not have
            signal.signal(_wake_up_signal(), lambda *_: None)
            handler = signal.getsignal(signal.SIGTERM)
            _thread.start_new_thread(_receive, (starter.pid, threading.get_ident(), handler))
        return bootstrap(process, *arguments, **keywords)

    return receive_and_run


def _receive(starter: int, main_thread: int, inherited_handler: object) -> None:
    """Waits for SIGTERMs on a child process's thread, and drops those sent to the whole pod.

    Any other SIGTERM has its usual effect, as does one from the parent (the pid `starter`), the
    child itself or the launcher. `inherited_handler` is the SIGTERM handler that the child began
    with.
    """
    # Any other signal is for the main thread, whose blocking calls it must interrupt.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        sender = signal.sigwaitinfo(_SIGTERM).si_pid
        deliberate = sender in (starter, os.getpid()) or pod_sigterm.is_launcher(sender)
        if not deliberate and pod_sigterm.terminating_launcher():
            continue
        is_loader_worker = _status(os.getpid()).get("Name") == _LOADER_WORKER_NAME
        has_own_handler = signal.getsignal(signal.SIGTERM) is not inherited_handler
        if sender == starter and is_loader_worker and not has_own_handler:
            os._exit(0)  # as PyTorch's handler does when the sender is the parent
        with _signal_mask(signal.SIG_UNBLOCK):
            signal.raise_signal(signal.SIGTERM)
        # Python runs handlers on the main thread, which may be in a blocking call.
        signal.pthread_kill(main_thread, _wake_up_signal())


def _wake_up_signal() -> int:
    """Returns an otherwise unused signal, which interrupts the main thread's blocking calls."""
    return signal.SIGRTMAX - 2


def _killing_if_stuck(terminate: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wraps `terminate` so that a child that cannot take its SIGTERM is killed."""

    @functools.wraps(terminate)
    def terminate_surely(popen: Any) -> None:
        terminate(popen)
        try:
            _thread.start_new_thread(_kill_if_stuck, (popen,))
        except RuntimeError:  # Python is exiting
            _kill_if_stuck(popen)

    return terminate_surely


def _kill_if_stuck(popen: Any) -> None:
    """Sends SIGKILL to a `multiprocessing` child that is still alive a while after `terminate()`.

    A child that has chosen to handle or ignore SIGTERM is spared, unless the signal is still
    pending.
    """
    deadline = time.monotonic() + STUCK_SECONDS
    while popen.returncode is None and (status := _status(popen.pid)):
        if status["State"].startswith("Z"):
            return
        if time.monotonic() > deadline:
            handled = _has_sigterm(status, "SigCgt") and status["Name"] != _LOADER_WORKER_NAME
            survives = handled or _has_sigterm(status, "SigIgn")
            if not survives or _has_sigterm(status, "ShdPnd"):
                popen.kill()
            return
        time.sleep(_POLL_SECONDS)


def _status(pid: int) -> dict[str, str]:
    """Returns the fields of `/proc/PID/status`, or none if the process is gone."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _has_sigterm(status: dict[str, str], mask: str) -> bool:
    """Returns whether SIGTERM is set in one of the signal masks in `/proc/PID/status`.

    `status` holds that file's fields, and `mask` names one of them, such as `SigIgn`.
    """
    return bool(int(status.get(mask, "0"), 16) >> (signal.SIGTERM - 1) & 1)


def _unblocking_sigterm(execute: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Popen._execute_child` so that new subprocesses start with SIGTERM unblocked."""
    # It would inherit a shielded process's mask, and could not be terminated.

    @functools.wraps(execute)
    def execute_unblocked(*arguments: Any, **keywords: Any) -> None:
        shielded = _shielded_pid == os.getpid()
        with _signal_mask(signal.SIG_UNBLOCK) if shielded else contextlib.nullcontext():
            execute(*arguments, **keywords)

    return execute_unblocked


def _unblock_in_plain_fork() -> None:
    """Unblocks SIGTERM in a process that a `multiprocessing` child has forked with `os.fork`."""
    # A fork does not inherit the receiving thread, and only `multiprocessing` starts another.
    if _shielded_pid is not None and not getattr(_starting, "active", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGTERM)
