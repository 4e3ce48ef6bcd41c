"""Binds the parts of NVML, which comes with NVIDIA's driver, that measure energy and check health.

Any call may hang on a failing GPU. Run as a program, the module prints what is wrong with the
container's GPUs, or nothing.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

LIBRARY = "libnvidia-ml.so.1"

# The numbers and the layout below are those of nvml.h.
_SUCCESS = 0
_UNKNOWN_ERROR = 999
_FAULTS = {
    8: "has too little power",
    11: "has a problem with its interrupts",
    15: "has fallen off the bus",
    16: "needs a reset",
    _UNKNOWN_ERROR: "gives an internal error of the driver",
}
_UUID_BYTES = 96
_FI_DEV_REMAPPED_FAILURE = 145
_FI_DEV_GET_GPU_RECOVERY_ACTION = 230
_RECOVERY_ACTIONS = {
    1: "needs a reset",
    2: "needs a reboot of its node",
    3: "needs its peer-to-peer traffic drained",
    4: "needs to be drained and reset",
}


class _Value(ctypes.Union):
    _fields_ = (("uiVal", ctypes.c_uint), ("ullVal", ctypes.c_ulonglong))


class _FieldValue(ctypes.Structure):
    _fields_ = (
        ("fieldId", ctypes.c_uint),
        ("scopeId", ctypes.c_uint),
        ("timestamp", ctypes.c_longlong),
        ("latencyUsec", ctypes.c_longlong),
        ("valueType", ctypes.c_int),
        ("nvmlReturn", ctypes.c_int),
        ("value", _Value),
    )


class NvmlError(OSError):
    """NVML is installed but does not start. `errno` holds its return code."""


class Nvml:
    """A started NVML. Creating it raises `OSError` if there is no driver."""

    def __init__(self) -> None:
        self._library = library = ctypes.CDLL(LIBRARY)
        count = ctypes.c_uint()
        if code := library.nvmlInit_v2() or library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            raise NvmlError(code, f"NVML error {code}")
        self.devices: dict[str, ctypes.c_void_p] = {}
        """The handles of the GPUs that this container sees, by UUID, in index order."""
        self.inaccessible: dict[int, int] = {}
        """NVML's return code for each GPU that it cannot identify, by index."""
        for index in range(count.value):
            device, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(_UUID_BYTES)
            code = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(device))
            if code := code or library.nvmlDeviceGetUUID(device, uuid, _UUID_BYTES):
                self.inaccessible[index] = code
            self.devices[uuid.value.decode() or f"inaccessible: {index}"] = device

    def millijoules(self, uuid: str) -> int | None:
        """Returns a GPU's energy use since the driver was loaded, or `None` before Volta."""
        count = ctypes.c_ulonglong()
        read = self._library.nvmlDeviceGetTotalEnergyConsumption
        return count.value if read(self.devices[uuid], ctypes.byref(count)) == _SUCCESS else None

    def problem(self, uuid: str) -> str | None:
        """Returns a phrase such as "needs a reset" for a GPU that is unfit, or else `None`."""
        code, action = self._field(uuid, _FI_DEV_GET_GPU_RECOVERY_ACTION)
        if code == _SUCCESS:
            return (
                _RECOVERY_ACTIONS.get(action, f"needs recovery action {action}") if action else None
            )
        # A driver before R570 does not have the field, and may say so with any vague error.
        if code in _FAULTS and code != _UNKNOWN_ERROR:
            return _FAULTS[code]
        has_failed = self._field(uuid, _FI_DEV_REMAPPED_FAILURE) == (_SUCCESS, 1)
        return "has failed to remap a row of its memory" if has_failed else None

    def _field(self, uuid: str, field_id: int) -> tuple[int, int]:
        """Returns NVML's return code for one field of a GPU, and the field's value."""
        field = _FieldValue(fieldId=field_id)
        code = self._library.nvmlDeviceGetFieldValues(self.devices[uuid], 1, ctypes.byref(field))
        return code or field.nvmlReturn, field.value.uiVal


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
    return [uuid for uuid in gpus if uuid.startswith("GPU-")]


def find_problem(environment: Mapping[str, str]) -> str | None:
    """Returns a sentence on why one of this process's GPUs is unfit, or `None` if none is."""
    try:
        nvml = Nvml()
    except NvmlError as error:
        # A container that was given no GPU may have the library all the same.
        is_fault = error.errno in _FAULTS and Path("/dev/nvidiactl").exists()
        return f"NVML does not start (error {error.errno})" if is_fault else None
    own = own_gpus(list(nvml.devices), environment)
    # A lost GPU has no UUID. If the container sees other pods' GPUs too, it may be one of theirs.
    if len(own) + len(nvml.inaccessible) == len(nvml.devices):
        for index, code in nvml.inaccessible.items():
            if code in _FAULTS:
                return f"GPU {index} {_FAULTS[code]}"
    return next((f"{uuid} {problem}" for uuid in own if (problem := nvml.problem(uuid))), None)


if __name__ == "__main__":
    print(find_problem(os.environ) or "", end="")
