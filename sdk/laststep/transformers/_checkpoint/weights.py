"""Makes sure that the Trainer saves its weights in a form that it can load back completely."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from laststep._adapters import packages, trainers
from laststep.errors import UsageError
from laststep.torch._changes.digests import digest
from laststep.transformers._releases import IS_RELEASE_4

_transformers = packages.require("transformers")


@contextlib.contextmanager
def under_loadable_names(trainer: Any) -> Iterator[None]:
    """Makes `save_pretrained` keep the weights' names as they are in memory, within the block."""
    # By default, some models are saved under legacy names that the Trainer does not load.
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    with trainers.Patches() as patches:
        if isinstance(model, _transformers.PreTrainedModel) and IS_RELEASE_4:
            patches.set(model, "_checkpoint_conversion_mapping", {})
        elif isinstance(model, _transformers.PreTrainedModel):
            save = functools.partial(model.save_pretrained, save_original_format=False)
            patches.set(model, "save_pretrained", save)
        yield


def save_any_module(
    trainer: Any, save: Callable[..., None], output_dir: str, state_dict: Any = None
) -> None:
    """Calls `save`, the Trainer's `_save`, with copies of any tied or non-contiguous weights.

    `_save` would fail on those in a model that has no `save_pretrained`.
    """
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.args.should_save and not hasattr(model, "save_pretrained"):
        state_dict = dict(trainer.model.state_dict() if state_dict is None else state_dict)
        for name, tensor in _shared_or_strided(state_dict):
            state_dict[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    save(output_dir, state_dict=state_dict)


def _shared_or_strided(state_dict: dict[str, Any]) -> list[tuple[str, Any]]:
    """Returns the tensors that share their storage with another, or are not contiguous in it."""
    found, seen = [], set()
    for name, tensor in state_dict.items():
        if torch.is_tensor(tensor) and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            is_whole = tensor.is_contiguous() and tensor.nbytes == storage.nbytes()
            if storage.data_ptr() in seen or not is_whole:
                found.append((name, tensor))
            seen.add(storage.data_ptr())
    return found


def are_in_files(folder: Path) -> bool:
    """Returns whether a checkpoint has whole weights or adapters, as the Trainer writes them."""
    patterns = ("*model*.safetensors", "*/adapter_model.safetensors", "pytorch_model*.bin")
    return any(any(folder.glob(each)) for each in patterns)


def fingerprint(trainer: Any) -> list[Any]:
    """Returns a value that changes when the model's weights are written to."""
    tensors = [*trainer.model.parameters(), *trainer.model.buffers()]
    # Loading into FSDP is a collective, so its ranks must agree, and their shards might not.
    return [(each._version, trainer.is_fsdp_enabled or digest(each)) for each in tensors]


def require_fit(model: Any, loaded: Any, folder: str | None) -> None:
    """Raises `UsageError` if the weights that were loaded from `folder` do not match the model.

    `loaded` is the result of `load_state_dict`, with its missing and unexpected keys.
    """
    # The Trainer only warns, and goes on with whatever weights the model had.
    missing, unexpected = _not_loaded(model, loaded.missing_keys), loaded.unexpected_keys
    if missing or unexpected:
        raise UsageError(
            f"the weights in {folder} do not fit the model: {len(missing)} missing "
            f"{missing[:3]}, {len(unexpected)} unexpected {unexpected[:3]}. If the model has "
            "changed, start this run under another checkpoint.path. If a plain Trainer wrote "
            "them, load them with from_pretrained and write them back with "
            "save_pretrained(folder, save_original_format=False)"
        )


def _not_loaded(model: Any, missing: list[str]) -> list[str]:
    """Returns those of `load_state_dict`'s `missing` keys whose weights really were not loaded.

    It leaves out a weight that is tied to a loaded one, or that the model never saves.
    """
    weights = model.state_dict(keep_vars=True)
    loaded = {id(weights[name]) for name in weights.keys() - missing}
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return [name for name in missing if name not in ignored and id(weights.get(name)) not in loaded]
