"""Starts, finds and signals the launcher's descendants, through Linux's `/proc` and `prctl`."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import re
import resource
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from laststep_common import stack_dump
from laststep_common.invocation import ENVIRONMENT_MANAGERS, SHELLS

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_LAUNCHERS = {"accelerate", "accelerate-launch", "accelerate.commands.launch", "torchrun"}
_WRAPPERS = {"time", "timeout"}
_FILTERS = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk"}
# The name of a process that passes signals on to its ranks. Other releases look for it too.
RELAY_NAME = b"laststep-agent"
_libc = ctypes.CDLL(None)
_prctl = _libc.prctl


def adopt_orphans() -> None:
    """Makes this process the parent of its orphaned descendants, so it can kill and reap them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    """Has the kernel send this process the signal `number` when its parent dies."""
    _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def spawn(
    command: Sequence[str], environment: Mapping[str, str], pipes: tuple[int, int], *passed: int
) -> subprocess.Popen[bytes]:
    """Starts a command in a new session, to be killed when this process dies.

    `pipes` are the descriptors for its standard output and error, and `passed` are further
    descriptors that it inherits.
    """
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=pipes[0],
        stderr=pipes[1],
        pass_fds=passed,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )


def _children() -> dict[int, list[int]]:
    """Returns the pids of every visible process's children, by the parent's pid."""
    children = collections.defaultdict(list)
    for entry in os.scandir("/proc"):
        if entry.name.isdigit():
            with contextlib.suppress(OSError, IndexError):
                after_name = Path(entry.path, "stat").read_bytes().rpartition(b")")[2]
                children[int(after_name.split()[1])].append(int(entry.name))
    return children


def _below(roots: Iterable[int]) -> list[int]:
    """Returns the pids of all descendants of these processes."""
    children = _children()
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found


def descendants(but_session: int | None = None) -> list[int]:
    """Returns the pids of this process's descendants, except those in the session `but_session`."""
    found = _below([os.getpid()])
    return [pid for pid in found if but_session is None or _session(pid) != but_session]


def descendants_in_session(session: int) -> list[int]:
    """Returns the pids of this process's descendants that are in that session."""
    return [pid for pid in descendants() if _session(pid) == session]


def children_in_session(session: int) -> list[int]:
    """Returns the pids of this process's children that are in that session."""
    return [pid for pid in _children()[os.getpid()] if _session(pid) == session]


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def rename(name: bytes) -> bytes:
    """Changes the name that `top` shows for this process, and returns the old name."""
    old = _read(os.getpid(), "comm").strip()
    _prctl(_PR_SET_NAME, name, 0, 0, 0)
    return old


def become_relay() -> None:
    """Marks this process, by renaming it, as one that forwards signals to the ranks below it.

    The launcher then signals this process, such as a patched torchrun, and not the ranks directly.
    """
    rename(RELAY_NAME)


def find_ranks(pid: int) -> list[int]:
    """Returns the pids of the ranks that the command `pid` runs, behind any shell or launcher."""
    # Shells and launchers die of a signal, or start a kill timer, rather than pass it on.
    children = _children()
    return _started_ranks(pid, children) or _programs(pid, children)


def _started_ranks(pid: int, children: Mapping[int, list[int]]) -> list[int]:
    """Returns the pids to signal in order to reach each rank at or below the process `pid`.

    A rank is recognized by `LOCAL_RANK` in its environment. A process named `RELAY_NAME` forwards
    signals itself, and stands for its ranks. `children` maps each pid to its children's.
    """
    if _read(pid, "comm").strip() == RELAY_NAME:
        return [pid]
    if _local_rank(pid) is not None:
        return _programs(pid, children)
    found = [rank for child in children[pid] for rank in _started_ranks(child, children)]
    numbers = {_local_rank(child) for child in children[pid]} - {None}
    # Lightning's first process is rank 0 itself, and starts only the others.
    is_rank = numbers and b"0" not in numbers and not _only_starts_others(pid)
    return [pid, *found] if is_rank else found


def _programs(pid: int, children: Mapping[int, list[int]]) -> list[int]:
    """Returns the pids of the real programs behind `pid`, looking through shells and wrappers.

    If `pid` is neither, the result is `[pid]`. Filters such as `tee` are left out. `children` maps
    each pid to its children's.
    """
    below = children[pid] if _only_starts_others(pid) else []
    programs = [program for child in below for program in _programs(child, children)]
    # A rank that outlives the `tee` behind it would die of its next line.
    return [p for p in programs if _executable(p) not in _FILTERS] or [pid]


def _only_starts_others(pid: int) -> bool:
    """Returns whether a process is a shell, a launcher or a wrapper such as `time` or `uv run`."""
    words = os.fsdecode(_read(pid, "cmdline")).split("\0")
    script = next((word for word in words[1:] if not word.startswith("-")), "")
    program, name = _executable(pid), Path(script).name
    runs_in_environment = "run" in words and bool({program, name} & ENVIRONMENT_MANAGERS)
    return program in SHELLS | _WRAPPERS or name in _LAUNCHERS or runs_in_environment


def _executable(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return ""


def _local_rank(pid: int) -> bytes | None:
    match = re.search(rb"(?:^|\0)LOCAL_RANK=([0-9]+)", _read(pid, "environ"))
    return match[1] if match else None


def _read(pid: int, name: str) -> bytes:
    """Returns the content of `/proc/PID/NAME`, or nothing if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def descendants_of_ranks(pids: list[int]) -> list[int]:
    """Returns the descendants, such as DataLoader workers, of the `pids` that called `join`."""
    ranks = [pid for pid in pids if _handles(pid, stack_dump.SIGNAL)]
    return [pid for pid in _below(ranks) if pid not in ranks]


def has_joined_rank(pids: list[int]) -> bool:
    """Returns whether any of `pids`, or any of their descendants, has called `laststep.join`."""
    return any(_handles(pid, stack_dump.SIGNAL) for pid in [*pids, *_below(pids)])


def _handles(pid: int, number: int) -> bool:
    """Returns whether a process has a handler for the signal `number`."""
    mask = re.search(rb"\nSigCgt:\s*([0-9a-f]+)", _read(pid, "status"))
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)


def scheduling(pid: int) -> tuple[str, int] | None:
    """Returns the state of a process's main thread, as `ps` shows it, and its context switches.

    The result is `None` if the process is gone, or a debugger is attached to it.
    """
    status = _read(pid, "status")
    state = re.search(rb"\nState:\s*(\w)", status)
    if not state or re.search(rb"\nTracerPid:\s*[1-9]", status):
        return None
    return state[1].decode(), sum(map(int, re.findall(rb"_ctxt_switches:\s*(\d+)", status)))


def send(pids: Iterable[int], number: int) -> None:
    """Sends the signal `number` to each process, skipping any that is gone or not ours."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def abort(pids: list[int]) -> None:
    """Makes each process print its stack and die. A stopped process shows where it was stopped."""
    for pid in pids:
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        # Were another thread to take the signal, the main one would run on. But one that could
        # not stop is stuck in the kernel, and takes none; and only glibc has `tgkill`.
        if _read(pid, "stat").rpartition(b")")[2].startswith(b" T") and hasattr(_libc, "tgkill"):
            _libc.tgkill(pid, pid, stack_dump.SIGNAL)
            _libc.tgkill(pid, pid, signal.SIGABRT)
        else:
            send([pid], signal.SIGABRT)
    send(pids, signal.SIGCONT)


def out_of_memory_kills(counters: Iterable[Path]) -> int:
    """Returns the container's count of OOM kills, from the first cgroup file that has one, or 0."""
    for path in counters:
        with contextlib.suppress(OSError):
            for line in path.read_text().splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
    return 0
