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

    `is_saved(loader)` returns whether a Loader is in the State. A resume recognizes the other
    Loaders by the line of the script that built them. It restores them only when the training loop
    begins, since an evaluation before that loop runs again and would move them on.
    """

    def __init__(self, is_saved: Callable[[object], bool]) -> None:
        self._is_saved = is_saved
        self._pending: dict[str, Any] = {}
        """The loaded positions that have not been given to their Loaders yet."""
        self._lasting: weakref.WeakSet[_loader.Loader] = weakref.WeakSet()
        """The Loaders that outlive an evaluation, and are not built anew for each."""

    def describe(self) -> dict[str, Any]:
        """Returns the positions of the Loaders outside the State, for a checkpoint.

        A Loader is left out if it was never read, or if the script builds it anew for each
        evaluation.
        """
        return {
            key: loader._side_state()
            for key, loader in self._loaders()
            if loader._tracker.drawn or loader._tracker.was_moved
            if loader in self._lasting or loader._tracker.served_several_steps
        } | self._pending

    def load(self, saved: Mapping[str, Any], at_once: bool) -> None:
        """Takes a checkpoint's positions of the Loaders outside the State, to restore them later.

        `saved` is a result of `describe`, and is applied when the training loop begins. With
        `at_once`, which is for scripts whose loop laststep cannot detect, it is applied now.
        """
        self._pending = dict(saved)
        if at_once:
            self.loop_starts()

    def loop_starts(self) -> None:
        """Restores the positions of the Loaders outside the State, as the training loop begins.

        A Loader that the script builds later gets its position when it is built.
        """
        self._lasting.update(loader for _, loader in self._loaders())
        self._move()
        _loader.call_on_new_loader(self._move)

    def _move(self) -> None:
        """Moves each existing Loader outside the State to its position from the checkpoint.

        Each position is applied only once. One that no longer fits is reported as a difference.
        """
        for key, loader in list(self._loaders()) if self._pending else ():
            if key not in self._pending:
                continue
            self._lasting.add(loader)
            try:
                loader.load_state_dict(self._pending.pop(key))
                loader._tracker.was_moved = True
            except ValueError as error:
                message = f"a Loader outside the State starts its data again: {error}"
                findings.note_difference("Loader", current_job.step() or 0, message)

    def _loaders(self) -> Iterator[tuple[str, _loader.Loader]]:
        """Yields each Loader outside the State, with the key under which its position is saved."""
        counts: collections.Counter[int] = collections.Counter()
        for loader, _ in _loader.own_loaders():
            counts[loader._site] += 1
            if not self._is_saved(loader):
                yield f"{loader._site}/{counts[loader._site]}", loader
