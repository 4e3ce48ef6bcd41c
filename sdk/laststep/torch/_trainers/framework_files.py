"""Corrects what goes wrong when a trainer itself saves and loads optimizers and schedulers."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from laststep._adapters.trainers import Patches
from laststep.torch._changes.object_graph import is_data


def keys_with_own_dtype(optimizers: Iterable[Any]) -> list[str]:
    """Returns the keys of optimizer state whose dtype is not its parameter's, as in Adafactor."""
    return sorted(
        {
            key
            for optimizer in optimizers
            for parameter, state in optimizer.state.items()
            if torch.is_tensor(parameter) and isinstance(state, dict)
            for key, value in state.items()
            if torch.is_tensor(value) and value.dtype != parameter.dtype
            if isinstance(key, str) and key != "step"
        }
    )


@contextlib.contextmanager
def keeping_dtypes(optimizers: Iterable[Any], keys: Collection[str]) -> Iterator[None]:
    """Has optimizer state keep its saved dtype when it is loaded within the `with` block.

    PyTorch's `load_state_dict` casts that state to the dtype of its parameter. `keys` names the
    entries of each parameter's state that must not be cast.
    """
    exact: list[tuple[Any, str, torch.Tensor]] = []

    def note(optimizer: Any, loaded: dict[str, Any]) -> None:
        for group, saved in zip(optimizer.param_groups, loaded["param_groups"], strict=False):
            for parameter, index in zip(group["params"], saved["params"], strict=False):
                state = loaded["state"].get(index, {})
                exact.extend(
                    (parameter, k, state[k]) for k in keys if torch.is_tensor(state.get(k))
                )

    def put_back(optimizer: Any) -> None:
        while exact:
            parameter, key, value = exact.pop()
            optimizer.state[parameter][key] = value.to(parameter.device)

    with contextlib.ExitStack() as hooks:
        for each in optimizers if keys else ():
            if hasattr(each, "_optimizer_load_state_dict_pre_hooks"):
                hooks.enter_context(each.register_load_state_dict_pre_hook(note))
                hooks.enter_context(each.register_load_state_dict_post_hook(put_back))
        yield


def save_only_data(scheduler: Any, patches: Patches) -> None:
    """Patches a learning-rate scheduler's `state_dict` to hold only plain data, and no objects.

    A nested scheduler would otherwise be pickled along with its optimizer, and after a resume would
    set the learning rate of that copy. Changes to such objects are saved separately.
    """
    if hasattr(scheduler, "state_dict") and hasattr(scheduler, "__dict__"):
        patches.wrap(scheduler, "state_dict", lambda method: _only_data(method()))


def _only_data(value: Any) -> Any:
    """Returns a scheduler's `state_dict` with only its plain data, such as numbers and tensors."""
    if is_data(value):
        return value
    if isinstance(value, dict):
        return {key: _only_data(each) for key, each in value.items() if _has_data(each)}
    return [_only_data(each) for each in value] if isinstance(value, list) else value


def _has_data(value: Any) -> bool:
    """Returns whether an entry of a scheduler's `state_dict` is to be kept in the checkpoint.

    Plain data is kept, and so is a list of nested states, as in `SequentialLR` and `LambdaLR`.
    """
    return is_data(value) or (
        isinstance(value, list) and all(each is None or isinstance(each, dict) for each in value)
    )
