"""Finds out that a job with `spec.attach` is about to train, or has ended, with no adapter."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from laststep._attach import notes
from laststep_common.protocol.messages import ATTACH_VARIABLE, printable

SCAN_SECONDS = 0.5
"""How often the command's processes are examined, until one has joined the job."""
_FRAMEWORKS = (b"/libtorch_python.so", b"/jaxlib/")
_STARTUP_MODULE = b"/laststep/launcher/startup/sitecustomize.py"

NEVER_ATTACHED = (
    "spec.attach is set, but the command has ended without calling Transformers' Trainer.train() "
    "or Lightning's Trainer.fit() in a Python that has laststep's PYTHONPATH. If it trains in "
    "another way, add laststep.join to its loop. In that case, or if it does not train, remove "
    "spec.attach"
)


class AttachWatch:
    """Watches one attempt's processes for a reason to fail the job, if `spec.attach` is set."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        """Why the command must not run, with the remedy, or `None`."""
        self._is_enabled = os.environ.get(ATTACH_VARIABLE) == "1"
        self._next_scan = 0.0
        self._hooked: set[tuple[int, bytes]] = set()
        """The pid and the command line of each process that is known to have the import hooks."""
        if self._is_enabled:
            notes.clear()

    def poll(self, descendants: Callable[[], Sequence[int]], has_succeeded: bool) -> None:
        """Sets `refusal` if there is a reason to.

        `descendants` returns the pids of the attempt's processes. `has_succeeded` says that all of
        them have exited by themselves, with code 0.
        """
        if not self._is_enabled or self.refusal:
            return
        noted = notes.read()
        if noted.refusal or noted.joined:
            self.refusal = noted.refusal
        elif has_succeeded:
            self.refusal = NEVER_ATTACHED
        elif time.monotonic() >= self._next_scan:
            self.refusal = next(filter(None, map(self._examine, descendants())), None)
            self._next_scan = time.monotonic() + SCAN_SECONDS

    def _examine(self, pid: int) -> str | None:
        """Returns a refusal if the process has loaded a framework without the import hooks."""
        try:
            command = Path(f"/proc/{pid}/cmdline").read_bytes()
            if (pid, command) in self._hooked:
                return None
            mapped = Path(f"/proc/{pid}/maps").read_bytes()
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            # A process that exits, or starts another program, has shown only a part of its maps.
            if not command or Path(f"/proc/{pid}/cmdline").read_bytes() != command:
                return None
        except OSError:
            return None
        if _STARTUP_MODULE in mapped or f"{ATTACH_VARIABLE}=0".encode() in variables:
            self._hooked.add((pid, command))
        elif any(library in mapped for library in _FRAMEWORKS):
            return _without_hooks(command.replace(b"\0", b" ").decode(errors="replace").strip())
        return None


def _without_hooks(command: str) -> str:
    return printable(
        f"spec.attach is set, but laststep's import hooks are missing from `{command[:200]}`. Run "
        "Python 3.10 or later without -I, -E or -S, keep the LASTSTEP_* variables, and extend "
        "PYTHONPATH instead of replacing it, as in PYTHONPATH=$PYTHONPATH:/app. If this program "
        f"only prepares the training, run it with {ATTACH_VARIABLE}=0"
    )
