"""Saves and restores the global generators of `random` and NumPy, which JAX scripts draw from."""

from __future__ import annotations

import hashlib
import json
import random
from collections.abc import Mapping
from typing import Any

import numpy as np


def capture() -> dict[str, Any]:
    """Returns the state of each global generator, in a form that JSON can store."""
    states = {"random": random.getstate(), "numpy.random": np.random.get_state(legacy=False)}
    captured: dict[str, Any] = json.loads(json.dumps(states, default=np.ndarray.tolist))
    return captured


def restore(states: Mapping[str, Any]) -> None:
    """Sets the states of the global generators of `random` and NumPy.

    `states` is a result of `capture`, or part of one. A generator that it lacks is left alone.
    """
    if "random" in states:
        version, words, gauss = states["random"]
        random.setstate((version, tuple(words), gauss))
    if "numpy.random" in states:
        np.random.set_state(states["numpy.random"])


def _reseeded(name: str, step: int) -> Any:
    """Returns a new state for the global random generator `name`, for a rank that a resize added.

    It is seeded from the generator's present state and from `step`, so that the rank repeats
    neither another rank's draws nor those of step 0.
    """
    before = capture()
    seed = hashlib.sha256(json.dumps([before[name], step]).encode()).digest()
    random.seed(seed)
    np.random.seed(np.frombuffer(seed, np.uint32))
    state = capture()[name]
    restore(before)
    return state


class Generators:
    """Saves and restores the global random generators of `random` and NumPy.

    A script may draw random numbers between `join` and its loop, as for a validation split. It does
    so again after a resume, and must get the same numbers as the first time. So a generator that it
    uses there gets its saved state only when the loop starts.
    """

    def __init__(self) -> None:
        self._at_join = capture()
        self._set_up_from: dict[str, Any] = self._at_join
        """The generators' states at the run's first `join`, which no unseeded script repeats."""
        self._pending: dict[str, Any] = {}
        """The saved generator states that are restored only when the training loop starts."""
        self._drawn_before_loop: set[str] | None = None
        """The generators used between `join` and the loop, or `None` until the loop is detected."""
        self._after_first_step: dict[str, Any] = {}
        self._drawn_in_steps: set[str] = set()
        self.has_stepped_twice = False

    def loop_started(self) -> None:
        """Restores the saved generator states that `load` put off until the training loop starts.

        It also records which generators the script has drawn from since `join`, so that the next
        resume puts those off too.
        """
        if self._drawn_before_loop is None:
            self._drawn_before_loop = _changed(self._at_join)
            self._restore_pending()

    def first_step_ended(self) -> None:
        """Restores the saved generator states that `load` put off, if they are still waiting.

        They wait for the start of the training loop, which cannot be detected in every script.
        """
        self._restore_pending()
        self._after_first_step = capture()

    def header(self) -> dict[str, Any]:
        """Returns the random generators' states, as fields of the rank's JSON index in a save."""
        early = self._drawn_before_loop
        if early is None and self.has_stepped_twice:
            # What has not moved since the first step was most likely drawn from before it.
            early = _changed(self._at_join) - _changed(self._after_first_step)
            early -= self._drawn_in_steps
        late = sorted({*(early or ()), *self._pending})
        return {
            "generators": capture() | self._pending,
            "drawn_before_loop": late,
            "generators_at_join": {name: self._set_up_from[name] for name in late},
        }

    def load(self, header: Mapping[str, Any], own: set[str], step: int) -> None:
        """Restores the global random generators from `header`, a rank's JSON index saved at `step`.

        A generator that the script uses between `join` and its loop is set as at the run's first
        `join`, and gets its saved state when the loop starts. `own` names the generators to reseed
        instead, because a resize has added this rank.
        """
        states = dict(header.get("generators", {}))
        states.update({name: _reseeded(name, step) for name in own & states.keys()})
        self._pending = {name: states.pop(name) for name in header.get("drawn_before_loop", ())}
        restore(states)
        self._drawn_in_steps = _changed(self._at_join)
        at_join = header.get("generators_at_join", {})
        restore({name: state for name, state in at_join.items() if name not in own})
        self._at_join = self._set_up_from = capture()

    def _restore_pending(self) -> None:
        restore(self._pending)
        self._pending = {}


def _changed(since: Mapping[str, Any]) -> set[str]:
    """Returns the names of the generators whose state differs from that in `since`."""
    now = capture()
    return {name for name in since if now[name] != since[name]}
