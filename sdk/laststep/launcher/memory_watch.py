"""Measures the memory tier's budget in the launcher, and allocates files there for the sidecar."""

from __future__ import annotations

import contextlib
import math
import os
import time

from laststep_common import memory_budget
from laststep_common.formats import shared_memory
from laststep_common.memory_allocator import Allocator
from laststep_common.protocol.messages import MemoryBudget

SAMPLE_SECONDS = 1.0


class MemoryWatch:
    """The launcher's part in the pod's memory tier. It does nothing if the pod has no tier."""

    def __init__(self) -> None:
        self.budget: MemoryBudget | None = None
        """The budget to report, or `None` if the tier is turned off or cannot be used."""
        self._folder = shared_memory.folder()
        self._allocator: Allocator | None = None
        self._sampled = -math.inf
        self._had_ranks = False

    def start(self) -> None:
        """Starts to serve the sidecar's requests, and takes the first sample."""
        if folder := self._folder:
            with contextlib.suppress(OSError):
                # The default folder is a volume, and one made in its place would not be in RAM.
                if shared_memory.FOLDER_VARIABLE in os.environ:
                    folder.mkdir(0o700, exist_ok=True)
                self._allocator = Allocator(folder)
        self.poll(has_ranks=False)

    def poll(self, has_ranks: bool) -> None:
        """Updates `budget` if a sample is due. `has_ranks` says whether any rank is running."""
        if self._folder is None or self._allocator is None:
            return
        if self._had_ranks and not has_ranks:
            shared_memory.forget_ranks(self._folder)
        self._had_ranks = has_ranks
        if time.monotonic() - self._sampled < SAMPLE_SECONDS:
            return
        self._sampled = time.monotonic()
        if usage := shared_memory.measure(self._folder):
            if usage.peak > usage.earlier_peak:
                shared_memory.record_peak(self._folder, usage.peak)
            training = shared_memory.has_trained(self._folder)
            self.budget = memory_budget.report(usage, training, self.budget)

    def clear_local_tier(self) -> None:
        """Deletes the tier if `laststep run` has made it, since that one outlives the process."""
        folder = self._folder
        if folder and folder.match(f"{shared_memory.SHARED_MEMORY}/laststep-*"):
            shared_memory.clear(folder)
