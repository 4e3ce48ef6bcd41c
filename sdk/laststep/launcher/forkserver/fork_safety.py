"""Checks whether the fork server is still safe to fork after it has imported a module.

It is not if the import has initialized CUDA or JAX, started a thread or a process, or left a file
or an accelerator's device open. A forked rank would lack these, or would share them with the
other ranks.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator, Set
from pathlib import Path

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # of pyarrow's allocator
_THREAD_EXIT_SECONDS = 1.0
# NVML leaves NVIDIA's devices open, and its driver is asked whether CUDA is in use too. Any other
# accelerator's runtime, such as ROCm's at /dev/kfd, shows by its open device that it has started.
_SHAREABLE_DEVICES = re.compile(
    r"/dev/(null|zero|full|u?random|tty|pts/\d+|nvidia(ctl|\d+|-uvm|-caps/.*|-nvswitch.*))"
)


@contextlib.contextmanager
def without_cuda_initialization() -> Iterator[None]:
    """Keeps `torch.cuda.is_available()` from initializing CUDA in the block, by using NVML."""
    # Many modules call it when they are imported, and CUDA cannot be used across a fork.
    given = _NVML_CHECK in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    yield
    if not given:
        os.environ.pop(_NVML_CHECK, None)


def find_problem(known_descriptors: Set[int]) -> str | None:
    """Returns why this process is unsafe to fork, or `None` if it is safe.

    The result is a phrase that completes the sentence "importing MODULE ...". `known_descriptors`
    are the file descriptors that were open before the imports.
    """
    if _cuda_is_initialised():
        return "initialises CUDA"
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "initialises JAX's devices"
    if thread := _surviving_thread():
        return f"starts a thread ({thread})"
    if _has_children():
        return "starts a process"
    for descriptor in sorted(open_descriptors() - known_descriptors):
        if not _can_be_shared(descriptor):
            return f"keeps {Path(f'/proc/self/fd/{descriptor}').readlink()} open"
    return None


def open_descriptors() -> set[int]:
    """Returns the file descriptors that this process has open."""
    listed = list(Path("/proc/self/fd").iterdir())
    return {int(path.name) for path in listed if path.is_symlink()}  # skips the listing's own


def _can_be_shared(descriptor: int) -> bool:
    """Returns whether forked ranks can safely inherit this open file descriptor.

    They can if it is a device such as `/dev/null`, or a file in append mode such as a log.
    """
    if stat.S_ISCHR(os.fstat(descriptor).st_mode):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        return _SHAREABLE_DEVICES.fullmatch(str(path)) is not None
    return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)


def _cuda_is_initialised() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def _surviving_thread() -> str | None:
    """Returns the name of a background thread that makes forking unsafe, or `None`.

    A fork copies only the calling thread. Thread pools that stop themselves at a fork, such as
    OpenBLAS's, do not count.
    """
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            return thread.name
    if _native_threads():
        # Pools that are made for forks, such as OpenBLAS's, stop now and start again on demand.
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while (names := _native_threads()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return f"{names[0]}, in compiled code" if names else None


def _native_threads() -> list[str]:
    """Returns the names of the process's other threads, except those known to be safe to fork."""
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if int(task.name) != os.getpid():
                names.append((task / "comm").read_text(errors="replace").strip())
    return [name for name in names if name not in _FORK_SAFE_THREADS]


def _has_children() -> bool:
    """Returns whether this process has a running child, after reaping those that have exited."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
