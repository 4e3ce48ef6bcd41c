"""Derives a checkpoint's UUID and folder name, so that all ranks and sidecars get the same."""

from __future__ import annotations

import uuid

from laststep_common.protocol.messages import Save

FLIGHT_RECORDER_PREFIX = "laststep.flight-recorder."

_NAMESPACE = uuid.UUID("5d0f3c1e-7b52-4c57-9a43-6c6173747374")


def checkpoint_uuid(token: str, save: Save) -> str:
    """Returns the UUID of a save in the attempt that has this token."""
    number = "rescued" if save.rescued else "frequent" if save.frequent else save.ordinal
    return str(uuid.uuid5(_NAMESPACE, f"{token}/{save.step}/{number}"))


def checkpoint_name(token: str, save: Save) -> str:
    """Returns the name of the folder of a save in the attempt that has this token."""
    return f"step-{save.step:09d}-{checkpoint_uuid(token, save)}"


def frequent_name(token: str, step: int, *, rescued: bool = False) -> str:
    """Returns the name of the folder of an attempt's frequent or rescued save at `step`."""
    return checkpoint_name(token, Save(0, step, "periodic", frequent=True, rescued=rescued))


def flight_recorder_name(attempt: int, token: str) -> str:
    """Returns the name of the folder that holds the flight recorders of an attempt's ranks."""
    return f"{FLIGHT_RECORDER_PREFIX}{attempt:06d}-{uuid.uuid5(_NAMESPACE, token).hex[:8]}"
