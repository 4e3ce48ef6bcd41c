"""Captures, restores and seeds the global random number generators of torch, NumPy and Python.

It also covers *trackers*, in which Megatron-Core, Transformer Engine and older releases of DTensor
keep further states of the GPU's generator by name, for dropout under tensor parallelism.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

_TRACKERS = ("megatron", "transformer_engine", "dtensor")
_DTENSOR = "torch.distributed.tensor._random"
_for_dtensor: dict[str, Any] = {}
"""The restored states of DTensor's tracker, until the first random operator creates it."""


def capture() -> dict[str, Any]:
    """Returns the global random number generators' states by name, with CUDA's if it is in use."""
    state = _capture_host()
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = [torch.cuda.get_rng_state(device) for device in _devices()]
    for tracker in _TRACKERS:
        if states := _states_in(tracker):
            state[tracker] = {name: _copy_of(each) for name, each in states.items()}
    return state


def restore(state: dict[str, Any]) -> None:
    """Sets the global random number generators to the states that `capture` returned."""
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        for device, saved in zip(_devices(), state["cuda"], strict=False):
            torch.cuda.set_rng_state(saved, device)
    for tracker in _TRACKERS:
        if tracker in state:
            _restore_tracker(tracker, state[tracker])


def changed(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Returns the names of the generators whose states differ between two results of `capture`."""
    return [name for name in now if _comparable(now[name]) != _comparable(before.get(name))]


def is_just_seeded(name: str, state: Any) -> bool:
    """Returns whether a random generator's `state` looks freshly seeded, with nothing drawn yet.

    `name` is the generator's key in a result of `capture`, such as `torch` or `numpy`.
    """
    if name == "torch":
        return torch.equal(state, torch.Generator().manual_seed(torch.initial_seed()).get_state())
    if name == "cuda":  # each device's seed is followed by how far it has got
        return not any(each[8:].any() for each in state)
    if name in _TRACKERS:
        return not any(each[8:].any() for each in state.values())
    # A Mersenne Twister is seeded at the end of its 624 words.
    position: int = state[1][-1] if name == "python" else state["state"].get("pos", 0)
    return position >= 623


def _comparable(state: Any) -> Any:
    """Returns a generator's state with lists in place of arrays, so that `==` compares it."""
    if isinstance(state, dict):
        return {key: _comparable(each) for key, each in state.items()}
    if isinstance(state, list):
        return list(map(_comparable, state))
    return state.tolist() if hasattr(state, "tolist") else state


def derive(*parts: object) -> int:
    """Hashes its arguments, such as a seed and an epoch number, to a new 64-bit seed.

    The same arguments give the same seed in every process.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Runs a block with the global CPU generators seeded, and then restores their states."""
    # A DataLoader worker has no other use for its generators.
    before = None if torch.utils.data.get_worker_info() else _capture_host()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        # Not the same words as above, which would give numpy the very same stream.
        numpy.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])
    try:
        yield
    finally:
        if before is not None:
            restore(before)


def _capture_host() -> dict[str, Any]:
    """Returns the states of the global generators other than CUDA's."""
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    return state


def _states_in(tracker: str) -> dict[str, Any] | None:
    """Returns the very dict that holds a tracker's states, or `None` if the process has none."""
    if tracker == "megatron":
        module = sys.modules.get("megatron.core.tensor_parallel.random")
        return getattr(getattr(module, "_CUDA_RNG_STATE_TRACKER", None), "states_", None)
    if tracker == "transformer_engine":
        module = sys.modules.get("transformer_engine.pytorch.distributed")
        return getattr(module, "get_all_rng_states", lambda: None)()
    created = getattr(sys.modules.get(_DTENSOR), "_rng_tracker", None)
    return _for_dtensor if created is None else getattr(created, "rng_states", None)


def _copy_of(state: Any) -> Any:
    """Returns a tracker's state as a tensor. One that CUDA graphs may use is a generator."""
    return state.get_state() if isinstance(state, torch.Generator) else state.clone()


def _restore_tracker(tracker: str, saved: dict[str, Any]) -> None:
    """Sets a tracker's states. Generators are set in place, since CUDA graphs refer to them."""
    if (states := _states_in(tracker)) is None:
        return
    if states is _for_dtensor and not states:
        _restore_on_creation(importlib.import_module(_DTENSOR).OffsetBasedRNGTracker)
    for name, state in saved.items():
        if isinstance(states.get(name), torch.Generator):
            states[name].set_state(state)
        else:
            states[name] = state.clone()


def _restore_on_creation(kind: Any) -> None:
    """Makes the next DTensor tracker, of the class `kind`, start from the restored states."""
    original = kind.__init__

    def create(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__ = original
        original(self, *args, **kwargs)
        getattr(self, "rng_states", {}).update(_for_dtensor)
        _for_dtensor.clear()

    kind.__init__ = create


def _devices() -> list[int]:
    """Returns the numbers of all CUDA devices, beginning with this rank's current device."""
    # The current device comes first because it may have another number on the next machine.
    current, count = torch.cuda.current_device(), torch.cuda.device_count()
    return [(current + i) % count for i in range(count)]
