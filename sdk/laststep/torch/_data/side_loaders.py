"""Saves the positions of the Loaders that the `State` was not given, such as one for validation.

Their epochs decide the order and the augmentations of what is evaluated, and so which weights are
the best and when training stops.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch._data import loader as _loader


class SideLoaders:
    """A Loader is known by the line that built it. `is_saved` says whether the State holds one.

    A resume moves them when the loop begins, since an evaluation before that is done again.
    """

    def __init__(self, is_saved: Callable[[object], bool]) -> None:
        self._is_saved = is_saved
        self._pending: dict[str, Any] = {}
        self._lasting: weakref.WeakSet[_loader.Loader] = weakref.WeakSet()
        """Those that the loop does not build anew for each evaluation."""

    def describe(self) -> dict[str, Any]:
        """Return the position of each Loader that a resumed run will use again."""
        return {
            key: loader._side_state()
            for key, loader in self._loaders()
            if loader._feed.drawn or loader._feed.was_moved
            if loader in self._lasting or loader._feed.served_several_steps
        } | self._pending

    def load(self, saved: Mapping[str, Any], at_once: bool) -> None:
        """Keep what `describe` returned until the loop begins, unless that will not be seen."""
        self._pending = dict(saved)
        if at_once:
            self.loop_starts()

    def loop_starts(self) -> None:
        """Move the Loaders that exist, and have the others moved when they are built."""
        self._lasting.update(loader for _, loader in self._loaders())
        self._move()
        _loader.call_on_new_loader(self._move)

    def _move(self) -> None:
        for key, loader in list(self._loaders()) if self._pending else ():
            if key not in self._pending:
                continue
            self._lasting.add(loader)
            try:
                loader.load_state_dict(self._pending.pop(key))
                loader._feed.was_moved = True
            except ValueError as error:
                message = f"a Loader outside the State starts its data again: {error}"
                findings.note_difference("Loader", current_job.step() or 0, message)

    def _loaders(self) -> Iterator[tuple[str, _loader.Loader]]:
        counts: collections.Counter[int] = collections.Counter()
        for loader, _ in _loader.live_loaders():
            counts[loader._site] += 1
            if not self._is_saved(loader):
                yield f"{loader._site}/{counts[loader._site]}", loader
