"""Keeps the job's saves of the Trainer's files from printing, logging and asking the Hub."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from laststep._adapters import packages, trainers

_transformers = packages.require("transformers")

_LOGGERS = ("transformers", "accelerate")
_PEFT_MODULES = ("peft", "peft.peft_model")
"""The modules from which Accelerate and `save_pretrained` take `get_peft_model_state_dict`."""


class Silence:
    """Turns off what Transformers and PEFT do at each save besides writing its files."""

    def __init__(self) -> None:
        self._saves_embeddings: dict[tuple[str, str], bool] = {}
        """Whether PEFT saves the embeddings, by the module that asks and the adapter's name."""

    @contextlib.contextmanager
    def of_logs(self) -> Iterator[None]:
        """Hides progress bars and logs below warnings within the block."""
        with trainers.Patches() as patches:
            # Release 4 has no such hook, and no bar.
            if set_tqdm_hook := getattr(_transformers.utils.logging, "set_tqdm_hook", None):
                patches.callback(set_tqdm_hook, set_tqdm_hook(_hidden_bar))
            for logger in map(logging.getLogger, _LOGGERS):
                if logger.isEnabledFor(logging.INFO):
                    patches.callback(logger.setLevel, logger.level)
                    logger.setLevel(logging.WARNING)
            yield

    def ask_hub(self, model: Any) -> None:
        """Lets PEFT ask the Hub now, so that the save for a notice need not wait for that."""
        module = sys.modules.get(name := _PEFT_MODULES[-1])
        for adapter in getattr(model, "peft_config", ()) if module else ():
            method = vars(module)["get_peft_model_state_dict"]
            self._adapter_weights(name, method, model, adapter_name=adapter)

    @contextlib.contextmanager
    def of_peft(self) -> Iterator[None]:
        """Spares PEFT all but its first question to the Hub within the block."""
        with trainers.Patches() as patches:
            for name in filter(sys.modules.__contains__, _PEFT_MODULES):
                wrapper = functools.partial(self._adapter_weights, name)
                patches.wrap(sys.modules[name], "get_peft_model_state_dict", wrapper)
            yield

    def _adapter_weights(
        self, caller: str, method: Callable[..., Any], model: Any, **options: Any
    ) -> Any:
        """Calls PEFT's `get_peft_model_state_dict`, and lets it ask the Hub only the first time.

        It asks for the base model's config, to save the embeddings if they have been resized.
        """
        options.pop("save_embedding_layers", None)  # the Trainer leaves it at "auto"
        # By caller, since the method may be a collective, and only rank 0 has both callers.
        key = caller, options.get("adapter_name", "")
        if key not in self._saves_embeddings:
            without = method(model, **options, save_embedding_layers=False)
            self._saves_embeddings[key] = method(model, **options).keys() != without.keys()
        return method(model, **options, save_embedding_layers=self._saves_embeddings[key])


def _hidden_bar(make: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make(*args, **options | {"disable": True})
