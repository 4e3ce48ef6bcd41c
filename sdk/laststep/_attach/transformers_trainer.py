"""Attaches `laststep.transformers` to any Transformers Trainer whose `train()` is called."""

from __future__ import annotations

import functools
import importlib
import types
from typing import Any

from laststep._attach import process


def patch(module: Any) -> None:
    """Wraps `train` of the Trainer in `module`, which is `transformers.trainer`.

    The constructor would be too early: a subclass is only half built there, and a script may make
    Trainers that only evaluate.
    """
    plain_train = module.Trainer.train

    @functools.wraps(plain_train)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if process.this.is_left_alone:
            return plain_train(trainer, *args, **kwargs)
        with process.loading_adapter():
            adapter = importlib.import_module("laststep.transformers")
        with process.training():
            if isinstance(getattr(trainer.train, "__self__", None), adapter.Attachment):
                return plain_train(trainer, *args, **kwargs)  # the script has attached it
            process.require_first_run("train()")
            before = vars(trainer).get("train")
            # The adapter calls what it finds here, and a subclass's `train` is running already.
            trainer.train = types.MethodType(plain_train, trainer)
            try:
                adapter.attach(trainer)
                return trainer.train(*args, **kwargs)
            finally:
                del trainer.train
                if before is not None:
                    trainer.train = before

    module.Trainer.train = train
