"""Tells a PEFT model's adapters from its base model, and loads the adapters back exactly."""

from __future__ import annotations

from collections.abc import Set
from pathlib import Path
from typing import Any

from laststep._adapters import packages
from laststep.errors import UsageError
from laststep.transformers._arguments import NEW_RUN
from laststep.transformers._checkpoint.param_groups import plain_name

_CONFIG_FILE = "adapter_config.json"


def names_in(model: Any) -> Set[str]:
    """Returns the names of a model's PEFT adapters. A model without any saves all its weights."""
    return frozenset(getattr(model, "peft_config", ()))


def is_saved(name: str, adapters: Set[str]) -> bool:
    """Returns whether the files of these adapters hold the parameter `name`."""
    parts = name.split(".")
    # Of a prompt encoder they hold the output, from which training cannot go on.
    return not adapters.isdisjoint(parts) and "prompt_encoder" not in parts


def base_weights(model: Any, optimizer: Any) -> dict[str, Any]:
    """Returns the frozen parameters under a model's adapters by name, which no save holds."""
    if not (adapters := names_in(model)):
        return {}
    trained = {id(each) for group in optimizer.param_groups for each in group["params"]}
    # A module in `modules_to_save` keeps its unused original, which is often a new, random head.
    others = {*adapters, "original_module"}
    return {
        plain_name(name): each
        for name, each in model.named_parameters()
        if id(each) not in trained and others.isdisjoint(name.split("."))
        # The first FSDP and ZeRO-3 keep the values elsewhere.
        if not (hasattr(each, "_fsdp_flattened") or hasattr(each, "ds_tensor"))
    }


def load(model: Any, folder: Path) -> bool:
    """Fills a model's adapters from a Trainer's checkpoint, and returns whether it has any.

    The Trainer's own load turns 16-bit adapters into float32, and may leave the model in evaluation
    mode. Older releases also pass over the default adapter if there is a second, as in DPO.
    """
    folders = {name: folder if name == "default" else folder / name for name in names_in(model)}
    missing = sorted(name for name, each in folders.items() if not (each / _CONFIG_FILE).is_file())
    if len(missing) == len(folders):
        return False
    if missing:
        raise UsageError(
            f"the model has adapters that {folder} lacks ({', '.join(missing)}): build the model "
            f"as before, or {NEW_RUN}"
        )
    peft = packages.require("peft")
    for name, each in folders.items():
        peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(each), "cpu"), name)
    return True
