"""Finds a data loader that feeds the steps and that the `State` lacks."""

from __future__ import annotations

import gc
from collections.abc import Callable

from laststep.errors import UsageError
from laststep.torch._loader import Loader


class UnsavedLoaders:
    """Built at `join`, and asked at the end of the attempt's first step."""

    def __init__(self, is_saved: Callable[[object], bool]) -> None:
        self._is_saved = is_saved

    def check(self) -> None:
        """Raise `UsageError` if the step drew from a loader whose position would not be saved."""
        for each in gc.get_objects():
            if type(each) is Loader and each.is_open() and not self._is_saved(each):
                raise UsageError(
                    "a Loader feeds the steps and is not in the State, so a resume would start "
                    "its data again: add it, as in State(..., data=loader)"
                )
