"""Installs the hooks that run before and after the step of every optimizer in the process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from laststep.torch._changes import gradients
from laststep.torch._checkpoint import snapshot

_listener: Callable[[], Callable[[torch.optim.Optimizer], None] | None] = lambda: None  # noqa: E731


@functools.cache
def install() -> None:
    """Registers the hooks, once per process.

    A step then waits for a save's copy of the tensors, and marks its gradients as applied.
    """
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def listen(method: Callable[[torch.optim.Optimizer], None]) -> None:
    """Has `method` called after each optimizer step, in place of any earlier listener.

    The method is held weakly, so the calls end when its object is gone.
    """
    global _listener
    install()
    _listener = weakref.WeakMethod(method)


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        snapshot.before_update()


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A compiled step would have its graph broken here. Its gradients then count as pending.
    if not torch.compiler.is_compiling():
        gradients.mark_spent(optimizer)
        if listener := _listener():
            listener(optimizer)
