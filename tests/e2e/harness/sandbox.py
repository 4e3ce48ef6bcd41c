"""Runs a container as a process under bubblewrap, with its own mounts, PIDs and host name."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import children
from tests.support.wait import until

CHECKOUT = Path(__file__).resolve().parents[3]
DEFAULT_SHM_BYTES = 64 << 20  # As containerd's.
_SYSTEM = ["/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr"]
_PYTHON = [sys.prefix, sys.base_prefix, os.path.realpath(sys.base_prefix)]
# A virtual environment may take its packages from another one, through a .pth file.
_PYTHON += [path for path in sys.path if path.endswith("site-packages")]
_IMAGE_FILES = sorted({Path(path) for path in [*_SYSTEM, *_PYTHON, CHECKOUT]})
_IMAGE_VARIABLES = {
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin:{CHECKOUT}/.tools/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
} | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}

OTHER_BUILDS = {}
"""Images that hold another source tree than this checkout, by name."""


def python_path(tree):
    """Returns the PYTHONPATH that selects the packages of a source tree."""
    return ":".join(str(tree / part) for part in ("sdk", "store", "sidecar", "operator", "cli"))


class Mount(NamedTuple):
    """A host path, `source`, that appears at `target` inside a container."""

    target: Path
    source: Path
    read_only: bool = False


def innermost_pid(process):
    """Returns the PID that a process has inside its container."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[-1]) for line in lines if line.startswith("NSpid:"))


def _expose(path, targets):
    """Returns the flags that mount a host path read-only, leaving room for mounts at `targets`."""
    missing = (t for t in targets if t.is_symlink() or not os.path.lexists(t))
    if path in targets:
        return []
    if not any(target.is_relative_to(path) for target in missing):
        return ["--ro-bind-try", path, path]
    return [flag for entry in path.iterdir() for flag in _expose(entry, targets)]


class Sandbox:
    """One run of a container, from its start to its exit."""

    def __init__(self, command, variables, mounts, *, hostname, directory, read_only, log):
        self.log = log
        self._report = log.with_suffix(".json")
        targets = [mount.target for mount in mounts]
        flags = ["--die-with-parent", "--unshare-pid", "--as-pid-1", "--cap-drop", "ALL"]
        flags += ["--unshare-uts", "--hostname", hostname, "--proc", "/proc", "--dev", "/dev"]
        flags += ["--size", DEFAULT_SHM_BYTES, "--tmpfs", "/dev/shm"]
        flags += ["--dir", "/tmp", "--dir", "/root"]
        for path in _IMAGE_FILES:
            flags += _expose(path, targets)
        for mount in sorted(mounts, key=lambda mount: len(mount.target.parts)):
            flags += ["--ro-bind" if mount.read_only else "--bind", mount.source, mount.target]
        flags += ["--dir", directory, "--chdir", directory, "--clearenv"]
        if read_only:
            flags += ["--remount-ro", "/"]
        for name, value in (_IMAGE_VARIABLES | {"HOSTNAME": hostname} | variables).items():
            flags += ["--setenv", name, value]
        with self._report.open("w") as report:
            flags += ["--json-status-fd", report.fileno()]
            self._bwrap = children.spawn(
                ["bwrap", *flags, "--", *command], log, pass_fds=[report.fileno()]
            )
        self._first = None
        until(self._has_started, what=f"{command} to start")

    @property
    def exit_code(self):
        """Returns the exit code, which is 128 + N after signal N, or None while it runs."""
        code = self._bwrap.poll()
        return code if code is None or code >= 0 else 128 - code

    @property
    def failed_to_start(self):
        # bubblewrap reports an exit code only for a program that it could execute.
        return self._bwrap.poll() == 1 and "exit-code" not in self._report.read_text()

    def processes(self):
        """Returns process 1 and then its descendants, each after its parent."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._first and self.exit_code is None:
                return [self._first, *self._first.children(recursive=True)]
        return []

    def send(self, number):
        """Sends a signal to the container's process 1."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._first:
                self._first.send_signal(number)

    def send_to_all(self, number):
        reached = set()
        # Again until none is new, since one may fork meanwhile.
        while fresh := [process for process in self.processes() if process not in reached]:
            for process in fresh:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            reached.update(fresh)
            if number != signal.SIGSTOP:
                break

    def kill(self):
        """Kills process 1, which makes the kernel kill the rest of the container."""
        self.send(signal.SIGKILL)
        self._bwrap.wait()

    def _has_started(self):
        if self.exit_code is not None:
            return True
        line, complete, _ = self._report.read_text().partition("\n")
        with contextlib.suppress(psutil.Error):
            if complete:
                self._first = psutil.Process(json.loads(line)["child-pid"])
                return Path(self._first.exe()).name not in ("bwrap", "")
        return False
