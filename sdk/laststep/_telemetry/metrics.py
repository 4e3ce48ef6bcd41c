"""The numbers that a script reports, read without making the training thread wait."""

from __future__ import annotations

import contextlib
import math
import numbers
import queue
import threading
from collections.abc import Mapping
from typing import Any

from laststep_common.protocol.messages import MAX_METRICS, MAX_NAME_LENGTH

FETCH_SECONDS = 0.2
CATCH_UP_SECONDS = 2.0


def check_name(name: object, what: str) -> None:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(
            f"{what} needs a name of 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}"
        )


def _check_number(name: str, value: Any) -> None:
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"the metric {name!r} must be a single number, not {value!r:.80}")


def local(value: Any, what: str) -> Any:
    """Return a DTensor's value as a plain tensor, so that reading it is never a collective."""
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
    return {
        name: value if type(value) is float else local(value, f"the metric {name!r}")
        for name, value in metrics.items()
    }


def to_float(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def snapshot(value: Any) -> Any:
    """For reading later. The script may change a tensor in place meanwhile."""
    return value.detach().clone() if hasattr(value, "detach") else value


def finite(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that JSON can hold, which NaN and infinity are not."""
    return {name: value for name, value in values.items() if math.isfinite(value)}


def read_now(metrics: Mapping[str, Any]) -> dict[str, float]:
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"a save takes at most {MAX_METRICS} metrics, not {len(metrics)}")
    for name, value in metrics.items():
        check_name(name, "a metric")
        _check_number(name, value)
    return finite({name: to_float(value) for name, value in all_local(metrics).items()})


class Metrics:
    """The latest value of each. Reading one from an accelerator blocks, so a thread does that."""

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        self._previous: dict[str, float | None] = {}
        """Has every name that was reported, with the value before its latest."""
        self._on_device: dict[str, Any] = {}
        self._waiting: queue.SimpleQueue[threading.Event] = queue.SimpleQueue()
        self._fetcher: threading.Thread | None = None

    def update(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if name not in self._previous:
                self._admit(name, value)
            if isinstance(value, (float, numbers.Real)):
                self._set(name, float(value))
                continue
            _check_number(name, value)
            if getattr(value, "is_cpu", False):
                self._set(name, to_float(value))
            else:
                self._fetch_later(name, value)

    def _admit(self, name: str, value: Any) -> None:
        check_name(name, "a metric")
        _check_number(name, value)
        if len(self._previous) >= MAX_METRICS:
            raise ValueError(f"a job reports at most {MAX_METRICS} metrics; {name!r} is one more")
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
        """Wait for the values that are still on a device, unless it takes very long over them."""
        if self._fetcher is not None:
            self._waiting.put(read := threading.Event())
            read.wait(CATCH_UP_SECONDS)

    def names(self) -> list[str]:
        return list(self._previous)

    def last_two(self, name: str) -> tuple[float | None, float | None]:
        """Return the last two values that were read."""
        return self._previous.get(name), self._values.get(name)

    def latest(self) -> dict[str, float]:
        """Return the latest values that are finite."""
        return finite(self._values.copy())

    def not_finite(self) -> dict[str, str]:
        """Return the other latest values, as `nan`, `inf` or `-inf`."""
        values = self._values.copy()
        return {name: str(value) for name, value in values.items() if not math.isfinite(value)}
