"""Loads a model's weights alone from a DCP checkpoint, wherever its state dict has kept them."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.dcp._reader import StorageReader, load_alone
from laststep.torch._changes.edits import summarize
from laststep.torch._changes.object_graph import unwrap

_WRAPPERS = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module)\.")


def find_keys(name: str, keys: Collection[str], saved: Collection[str]) -> dict[str, str] | None:
    """Returns the saved key for each key of the model `name`, or `None` if no one model fits.

    The saved keys may have any common prefix, as in `app.model.`. Of several that fit, such as a
    model and its moving average, the one that ends in `name` is taken, or else the empty one.
    """
    plain = {_WRAPPERS.sub("", key): key for key in saved}
    wanted = {key: _WRAPPERS.sub("", key) for key in keys}
    first = next(iter(wanted.values()), "")
    prefixes = [key.removesuffix(first) for key in plain if f".{key}".endswith(f".{first}")]
    fitting = [each for each in prefixes if all(each + key in plain for key in wanted.values())]
    named = [each for each in fitting if f".{each}".endswith(f".{name}.")]
    chosen = named or [each for each in fitting if not each] or fitting
    if len(chosen) != 1:
        return None
    return {key: plain[chosen[0] + bare] for key, bare in wanted.items()}


def load_into(checkpoint: Checkpoint, name: str, model: Any) -> None:
    """Loads the weights of the model `name`, which has `state_dict` and `load_state_dict`.

    Raises `ValueError` if the checkpoint does not hold exactly one model with these keys.
    """
    model = unwrap(model) if isinstance(model, torch.nn.Module) else model
    state = model.state_dict()
    tensors = {key: each for key, each in state.items() if isinstance(each, torch.Tensor)}
    reader = StorageReader(checkpoint)
    saved = reader.read_metadata().state_dict_metadata
    if (keys := find_keys(name, tensors, saved)) is None:
        raise ValueError(
            f"{checkpoint.url} holds no weights, or several sets of them, with the keys of {name}, "
            f"which are {summarize(list(tensors))}. Its own keys are {summarize(list(saved))}. "
            "Build the model as the source did, and give it the name that it has there"
        )
    load_alone({keys[key]: each for key, each in tensors.items()}, reader)
    model.load_state_dict(state)  # which copies nothing, but runs the model's own loading code
