"""Measures the energy that a rank's GPUs use, with NVML, which comes with NVIDIA's driver."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Sequence

from laststep_common.nvml import Nvml, own_gpus
from laststep_common.protocol.messages import MAX_GPUS

READ_SECONDS = 5.0
LAST_READ_SECONDS = 0.5


class Meter:
    """Adds up the energy that this rank's GPUs use.

    It reads on a thread of its own, because NVML is slow to start and hangs on a failing GPU.
    """

    def __init__(self) -> None:
        self.joules: dict[str, float] = {}
        """The energy that each GPU has used since `start`, by UUID."""
        self._counters: dict[str, int] = {}
        self._closing = threading.Event()

    def start(self) -> None:
        """Starts the thread that reads the counters, which takes a last reading at exit."""
        thread = threading.Thread(target=self._run, name="laststep-energy", daemon=True)
        thread.start()
        atexit.register(self._close, thread)

    def _run(self) -> None:
        try:
            nvml = Nvml()
        except OSError:
            return
        gpus = own_gpus(list(nvml.devices), os.environ)[:MAX_GPUS]
        self._read(nvml, gpus)
        closing = not gpus
        while not closing:
            closing = self._closing.wait(READ_SECONDS)
            self._read(nvml, gpus)

    def _close(self, thread: threading.Thread) -> None:
        self._closing.set()
        thread.join(LAST_READ_SECONDS)

    def _read(self, nvml: Nvml, gpus: Sequence[str]) -> None:
        joules = self.joules.copy()
        for uuid in gpus:
            if (counter := nvml.millijoules(uuid)) is not None:
                used = max(counter - self._counters.get(uuid, counter), 0)  # it may start again
                joules[uuid] = joules.get(uuid, 0.0) + used / 1000
                self._counters[uuid] = counter
        self.joules = joules
