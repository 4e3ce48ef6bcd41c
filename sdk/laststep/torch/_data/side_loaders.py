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
    """Saves and restores the Loaders that are not in the State, such as one for validation.

    `is_saved` says whether the State holds a Loader. Each of the others is identified by the line
    of the script that built it. A resume restores their positions only when the training loop
    begins, since an evaluation before the loop runs again.
    """

    def __init__(self, is_saved: Callable[[object], bool]) -> None:
        self._is_saved = is_saved
        self._pending: dict[str, Any] = {}
        """The loaded positions that have not been given to their Loaders yet."""
        self._lasting: weakref.WeakSet[_loader.Loader] = weakref.WeakSet()
        """The Loaders that outlive an evaluation, and are not built anew for each."""

    def describe(self) -> dict[str, Any]:
        """Returns the position of each Loader that a resumed run will use again."""
        return {
            key: loader._side_state()
            for key, loader in self._loaders()
            if loader._feed.drawn or loader._feed.was_moved
            if loader in self._lasting or loader._feed.served_several_steps
        } | self._pending

    def load(self, saved: Mapping[str, Any], at_once: bool) -> None:
        """Keeps the positions that `describe` returned, to restore when the training loop begins.

        With `at_once`, which is for a loop whose start cannot be seen, they are restored now.
        """
        self._pending = dict(saved)
        if at_once:
            self.loop_starts()

    def loop_starts(self) -> None:
        """Restores the Loaders that exist, and has the others restored when they are built."""
        self._lasting.update(loader for _, loader in self._loaders())
        self._move()
        _loader.call_on_new_loader(self._move)

    def _move(self) -> None:
        """Gives each loaded position to its Loader, if that Loader has been built."""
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
        """Yields each Loader outside the State, with the key under which its position is saved."""
        counts: collections.Counter[int] = collections.Counter()
        for loader, _ in _loader.live_loaders():
            counts[loader._site] += 1
            if not self._is_saved(loader):
                yield f"{loader._site}/{counts[loader._site]}", loader
