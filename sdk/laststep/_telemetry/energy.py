"""Measures the energy that a rank's GPUs use, with NVML, which comes with NVIDIA's driver."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Mapping, Sequence

from laststep_common.protocol.messages import MAX_GPUS

LIBRARY = "libnvidia-ml.so.1"
READ_SECONDS = 5.0
LAST_READ_SECONDS = 0.5
_SUCCESS = 0
_UUID_BYTES = 96


class Nvml:
    """A binding to NVML's energy counters. Creating it raises `OSError` if there is no driver."""

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL(LIBRARY)
        count = ctypes.c_uint()
        if code := library.nvmlInit_v2() or library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            raise OSError(f"NVML error {code}")
        self.devices: dict[str, ctypes.c_void_p] = {}
        """The handles of the GPUs that this container sees, by UUID, in index order."""
        for index in range(count.value):
            device, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
            if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device)) == _SUCCESS:
                library.nvmlDeviceGetUUID(device, uuid, _UUID_BYTES)
            self.devices[uuid.value.decode() or f"inaccessible: {index}"] = device

    def millijoules(self, uuid: str) -> int | None:
        """Returns a GPU's energy use since the driver was loaded, or `None` before Volta."""
        count = ctypes.c_ulonglong()
        read = self._library.nvmlDeviceGetTotalEnergyConsumption
        return count.value if read(self.devices[uuid], ctypes.byref(count)) == _SUCCESS else None


def own_gpus(seen: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Returns the UUIDs of the GPUs that belong to this process, out of all that NVML lists.

    `seen` is NVML's list. `CUDA_VISIBLE_DEVICES` and `NVIDIA_VISIBLE_DEVICES` narrow it down.
    """
    # A privileged pod sees its neighbours' GPUs too, and so does a process outside any pod.
    gpus = list(seen)
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        gpus = [
            uuid
            for index, uuid in enumerate(seen)
            if any(name == str(index) or uuid.startswith(name) for name in names)
        ]
    # What the device plugin allotted. A MIG slice matches no GPU: the counter is the whole board's.
    allotted = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if allotted.startswith(("GPU-", "MIG-")):
        gpus = [uuid for uuid in gpus if uuid in allotted.split(",")]
    return [uuid for uuid in gpus if uuid.startswith("GPU-")][:MAX_GPUS]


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
        gpus = own_gpus(list(nvml.devices), os.environ)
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
