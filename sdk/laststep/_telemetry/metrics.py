"""Checks and reads the numbers that a script reports, without making the training thread wait."""

from __future__ import annotations

import contextlib
import math
import numbers
import queue
import sys
import threading
from collections.abc import Mapping
from typing import Any

from laststep._telemetry import graph_capture
from laststep_common.protocol.messages import MAX_METRICS, MAX_NAME_LENGTH

FETCH_SECONDS = 0.2
CATCH_UP_SECONDS = 2.0


def check_name(name: object, what: str) -> None:
    """Raises `ValueError` unless the name of a metric or a section is short and printable.

    `what` begins the error message, as in "a metric".
    """
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(
            f"{what} needs a name of 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
        )


def _check_number(name: str, value: Any) -> None:
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"the metric {name!r} must be a single number, not {value!r:.80}")


def local(value: Any, what: str) -> Any:
    """Returns a DTensor's value as a plain tensor, and any other value as it is.

    Reading the result is never a collective. Raises a `TypeError` about `what` if this rank does
    not hold the DTensor's whole value.
    """
    if not hasattr(value, "device_mesh"):
        return value
    mesh = value.device_mesh
    split = any(not p.is_replicate() and mesh.size(i) > 1 for i, p in enumerate(value.placements))
    if split or mesh.get_coordinate() is None:
        raise TypeError(
            f"{what} is a DTensor of which this rank does not hold the whole value "
            f"({', '.join(map(repr, value.placements))}). Call full_tensor() on it, on all ranks "
            f"of its mesh, and pass the result"
        )
    return value.detach().to_local()


def all_local(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metrics with each DTensor replaced by a plain tensor."""
    return {
        name: value if type(value) is float else local(value, f"the metric {name!r}")
        for name, value in metrics.items()
    }


def to_float(value: Any) -> float:
    """Returns a number or a one-element tensor as a float, which may wait for its device."""
    return float(value.item() if hasattr(value, "item") else value)


def snapshot(value: Any) -> Any:
    """Returns a copy of a tensor, which the script may change in place. Other values pass as is.

    Any thread may pass the result to `to_float`.
    """
    if getattr(value, "is_cuda", False):
        return _HostCopy(value)
    return value.detach().clone() if hasattr(value, "detach") else value


def is_being_captured(value: Any) -> bool:
    """Returns whether a tensor has no value yet, since a CUDA graph is being captured."""
    if not getattr(value, "is_cuda", False):
        return False
    cuda = sys.modules["torch"].cuda
    with cuda.device(value.device):
        return bool(cuda.is_current_stream_capturing())


class _HostCopy:
    """A number on its way from a GPU to pinned memory, in the stream that has computed it."""

    def __init__(self, tensor: Any) -> None:
        self._cuda, self._device = sys.modules["torch"].cuda, tensor.device
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._copied = self._cuda.Event(blocking=True)  # or the wait would keep a core busy
        self._copied.record(self._cuda.current_stream(self._device))

    def item(self) -> Any:
        """Waits for the copy, and returns the number."""
        # Without the device, a new thread would create a context on GPU 0.
        with graph_capture.relaxed(), self._cuda.device(self._device):
            self._copied.synchronize()
            number = self._copy.item()
            del self._copy, self._copied  # freeing them calls CUDA too
        return number


def finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries whose values are neither NaN nor infinite, which JSON cannot hold."""
    return {name: value for name, value in values.items() if math.isfinite(value)}


def read_now(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Validates the metrics given to `job.save`, and returns them as floats without NaN or inf.

    Reading a tensor that is on a GPU blocks until it has been computed.
    """
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"a save takes at most {MAX_METRICS} metrics, not {len(metrics)}")
    for name, value in metrics.items():
        check_name(name, "a metric")
        _check_number(name, value)
    return finite({name: to_float(value) for name, value in all_local(metrics).items()})


class Metrics:
    """The latest value of each metric that the script has reported.

    Reading a value from an accelerator blocks, so a thread does that.
    """

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        self._previous: dict[str, float | None] = {}
        """The value before the latest, for every metric that has been reported."""
        self._on_device: dict[str, Any] = {}
        self._waiting: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._fetcher: threading.Thread | None = None

    def update(self, metrics: Mapping[str, Any]) -> None:
        """Records new values without blocking. Raises if a name or a value is not valid."""
        for name, value in metrics.items():
            if name not in self._previous:
                self._admit(name, value)
            if isinstance(value, (float, numbers.Real)):
                self._set(name, float(value))
                continue
            _check_number(name, value)
            if getattr(value, "is_cpu", False):
                self._set(name, to_float(value))
            elif not is_being_captured(value):
                self._fetch_later(name, value)

    def _admit(self, name: str, value: Any) -> None:
        """Registers a metric that is reported for the first time.

        Raises if its name or its value is invalid, or if the job already has `MAX_METRICS` metrics.
        """
        check_name(name, "a metric")
        _check_number(name, value)
        if len(self._previous) >= MAX_METRICS:
            raise ValueError(
                f"a job reports at most {MAX_METRICS} metrics; {name!r} is one more. Report "
                f"fewer, and leave step and epoch numbers out of their names"
            )
        self._previous[name] = None

    def _set(self, name: str, value: float) -> None:
        self._previous[name] = self._values.get(name)
        self._values[name] = value

    def _fetch_later(self, name: str, value: Any) -> None:
        self._on_device[name] = snapshot(value)
        if self._fetcher is None:
            self._fetcher = threading.Thread(target=self._fetch, name="laststep-read", daemon=True)
            self._fetcher.start()

    def _fetch(self) -> None:
        """Reads the values that are on a device, at intervals and whenever `catch_up` waits."""
        while True:
            waiting = [self._waiting.get() for _ in range(self._waiting.qsize())]
            for name in list(self._on_device):
                with contextlib.suppress(RuntimeError):  # a donated buffer: the next one will do
                    self._set(name, to_float(self._on_device.pop(name)))
            for read in waiting:
                read.set()
            with contextlib.suppress(queue.Empty):
                self._waiting.put(self._waiting.get(timeout=FETCH_SECONDS))

    def catch_up(self) -> None:
        """Waits up to `CATCH_UP_SECONDS` for the reported tensors to be read from the GPU."""
        if self._fetcher is not None:
            self._waiting.put(read := threading.Event())
            read.wait(CATCH_UP_SECONDS)

    def names(self) -> list[str]:
        """Returns the names of all metrics that have been reported."""
        return list(self._previous)

    def last_two(self, name: str) -> tuple[float | None, float | None]:
        """Returns a metric's previous and latest value, with `None` for one that does not exist."""
        return self._previous.get(name), self._values.get(name)

    def latest(self) -> dict[str, float]:
        """Returns each metric's latest value, leaving out NaN and infinity."""
        return finite(self._values.copy())

    def not_finite(self) -> dict[str, str]:
        """Returns the metrics whose latest value is not finite, as `nan`, `inf` or `-inf`."""
        values = self._values.copy()
        return {name: str(value) for name, value in values.items() if not math.isfinite(value)}
