"""The base class of the states that come with laststep."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any


class Adapter:
    """A state that the job tells about more than saves and loads, so that it can check a resume.

    A script's own state needs only `save` and `load`, and is not an `Adapter`.
    """

    current_step: Callable[[], int] = staticmethod(lambda: 0)
    """Returns the job's count of completed steps. `join` sets it."""

    def on_join(self) -> None:
        """Note what the script has built, before any checkpoint is loaded over it.

        Raises `UsageError` if a resume of this script could not be right.
        """

    def on_loop_start(self) -> None:
        """Finish a resume, now that the script's set-up is over and `job.steps()` begins.

        `loop_start.watch` tells a state when a loop of the script's own begins.
        """

    def check_first_step(self) -> None:
        """Raise `UsageError` if the attempt's first step used state that would not be saved.

        The job calls this before it counts that step.
        """

    def why_unresumable(self) -> str | None:
        """Return why this script could not load a checkpoint of the state as it is now, or None.

        The job asks at each save that training goes on after, and raises once that save is done.
        """
        return None

    def optimizers(self) -> Sequence[Any]:
        """Return the PyTorch optimizers whose learning rates a repeated step must repeat."""
        return ()

    def modules(self) -> Sequence[Any]:
        """Return the PyTorch modules that are being trained."""
        return ()


def jax_tree(state: object) -> Any:
    """Return the tree that a JAX state holds, or `None`."""
    if "jax" not in sys.modules:
        return None
    # Our own states note whether the script has read `value`, and refuse it if it has not.
    return getattr(state, "_value" if isinstance(state, Adapter) else "value", None)
