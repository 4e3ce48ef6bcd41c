"""Adds a `laststep.lightning.Callback` to any Lightning Trainer whose `fit()` is called."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from laststep._attach import process


def patch(module: Any) -> None:
    """Wraps `fit` of the Trainer in `module`, of `lightning.pytorch` or of `pytorch_lightning`."""
    plain_fit = module.Trainer.fit
    package = module.__name__.removesuffix(".trainer.trainer")

    @functools.wraps(plain_fit)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if process.this.is_left_alone:
            return plain_fit(trainer, *args, **kwargs)
        process.require_first_run("fit()")
        _add_callback(trainer, package)
        _allow_saved_config(trainer, package)
        with process.training():
            return plain_fit(trainer, *args, **kwargs)

    module.Trainer.fit = fit


def _add_callback(trainer: Any, package: str) -> None:
    """Gives the Trainer laststep's callback, unless the script has done so."""
    with process.loading_adapter():
        callback = importlib.import_module("laststep.lightning").Callback
    if not issubclass(callback, sys.modules[package].Callback):
        process.refuse(
            f"the Trainer is that of {package}, but both lightning and pytorch_lightning have been "
            "imported: use only one of them, in the script and in spec.preload"
        )
    # Lightning itself drops this one in favour of one from the module's `configure_callbacks`.
    if not any(isinstance(each, callback) for each in trainer.callbacks):
        trainer.callbacks.append(callback())


def _allow_saved_config(trainer: Any, package: str) -> None:
    """Lets LightningCLI overwrite the `config.yaml` of an earlier attempt, instead of raising."""
    if cli := sys.modules.get(f"{package}.cli"):
        for callback in trainer.callbacks:
            if isinstance(callback, cli.SaveConfigCallback):
                callback.overwrite = True
