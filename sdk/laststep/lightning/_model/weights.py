"""Restores the parameters and buffers that Lightning's own loading would not bring back.

Lightning loads rank 0's `state_dict` into all ranks, and runs `on_fit_start` and `on_train_start`
after that. Those hooks may initialize weights or add modules, and ranks may differ from rank 0.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from laststep.errors import UsageError
from laststep.lightning._builtins import builtin_callbacks, defined_by_lightning
from laststep.torch._parallel.ddp import broadcasts_buffers

_LARGE_BUFFER = 1 << 20
_BYTES_COMPARED = 1024


class Weights:
    """Saves and restores the parameters and buffers that Lightning's checkpoint would get wrong.

    Those are the ones that `on_fit_start` or `on_train_start` sets, and the ones that differ from
    rank 0's. It is not used if the model is sharded.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._held_back: dict[str, Any] = {}
        """The loaded tensors that are copied into the module only after `on_train_start`."""
        self._checksums: dict[str, str] = {}
        self._initialized: list[str] = []
        """The names of the tensors that `on_fit_start` or `on_train_start` set in a new run."""
        self._keys: set[str] = set()
        """The keys of the module's `state_dict` after `on_train_start`."""
        self._frozen: dict[str, int] = {}
        """The parameters that DDP does not average, each with its tensor version at the start."""

    def _tensors(self) -> dict[str, Any]:
        tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        return {name: t for name, t in tensors.items() if not torch.nn.parameter.is_lazy(t)}

    def load_what_exists(
        self, load: Callable[..., None], checkpoint: Mapping[str, Any], **options: Any
    ) -> None:
        """Loads the checkpoint's weights, except those that the module does not have yet.

        It wraps Lightning's `load_model_state_dict`. A hook may still create the missing ones, so
        they are loaded after `on_train_start`.
        """
        known, state = self._module.state_dict().keys(), checkpoint["state_dict"]
        if known <= state.keys():  # otherwise a hook renames them as they are loaded
            self._held_back = {key: state.pop(key) for key in list(state) if key not in known}
        load(checkpoint, **options)

    def before_start_up(self, saved: Mapping[str, Any] | None) -> None:
        """Keeps `on_fit_start` and `on_train_start` from spoiling the weights of a resumed run.

        In a new run (`saved` is `None`) it takes checksums, to learn which tensors those hooks
        write to. On a resume it copies the loaded values of those tensors, for `after_start_up` to
        put back.
        """
        tensors = self._tensors()
        parameters = self._module.named_parameters()
        self._frozen = {name: 0 for name, each in parameters if not each.requires_grad}
        if saved is None:
            self._checksums = {name: _checksum(each) for name, each in tensors.items()}
            return
        self._initialized = list(saved.get("initialized", ()))
        for name in tensors.keys() & self._initialized:
            self._held_back[name] = tensors[name].detach().to("cpu", copy=True)

    def after_start_up(self, saved: Mapping[str, Any] | None, same_ranks: bool) -> None:
        """Finishes loading the weights after `on_train_start`, or notes those set in a new run.

        On a resume it loads the tensors that `on_fit_start` and `on_train_start` create or
        overwrite. With as many ranks as before (`same_ranks`), it also loads those that differed
        from rank 0's. Load the optimizers first.
        """
        tensors = self._tensors()
        for name, before in self._checksums.items():
            if name in tensors and _checksum(tensors[name]) != before:
                self._initialized.append(name)
        self._keys = set(self._module.state_dict())
        if self._held_back:
            self._load_held_back()
        self._frozen = {name: tensors[name]._version for name in self._frozen if name in tensors}
        for name, gradient in (saved or {}).get("gradients", {}).items():
            tensors[name].grad = None if gradient is None else gradient.to(tensors[name].device)
        if saved and same_ranks:
            self._restore_own(saved, tensors)

    def _load_held_back(self) -> None:
        held_back, self._held_back = self._held_back, {}
        result = self._module.load_state_dict(self._module.state_dict() | held_back, strict=False)
        missing = set(result.unexpected_keys) - set(self._initialized)
        if missing and self._module.strict_loading:
            raise _refusal("the checkpoint has", min(missing), "that the module does not")

    def check_first_step(self) -> None:
        """Raises `UsageError` if the first step has added a weight that a resume could not load."""
        has_hook = not defined_by_lightning(self._module.on_load_checkpoint)
        if not has_hook and (added := self._module.state_dict().keys() - self._keys):
            raise _refusal("the first step added", min(added), "to the module")

    def describe(self) -> dict[str, Any]:
        """Returns this rank's tensors that may differ from rank 0's, for a checkpoint.

        They are its buffers, and the parameters that DDP does not average, with their optimizer
        state. The result also names the tensors that `on_fit_start` or `on_train_start` sets.
        """
        trainer = self._trainer
        described: dict[str, Any] = {"initialized": self._initialized, "own": {}, "optimizers": []}
        if _is_before_statistics_epoch(trainer):
            parameters = self._module.named_parameters()
            described["gradients"] = {name: each.grad for name, each in parameters}
        if trainer.global_rank == 0 or not isinstance(trainer.model, DistributedDataParallel):
            return described
        # Rank 0's buffers replace the others', but not before every forward pass.
        everything = not broadcasts_buffers(trainer.model)
        for name, buffer in self._module.named_buffers():
            if name in self._keys and (everything or buffer.nbytes < _LARGE_BUFFER):
                described["own"][name] = buffer
        # DDP ignores what was frozen when it was built, so each rank trains those by itself.
        tensors = self._tensors()
        frozen = self._frozen.keys() & tensors.keys()
        written = sorted(name for name in frozen if tensors[name]._version != self._frozen[name])
        for optimizer in trainer.optimizers:
            contents = {id(each) for group in optimizer.param_groups for each in group["params"]}
            trained = {name: tensors[name] for name in written if id(tensors[name]) in contents}
            described["own"] |= {name: each.detach() for name, each in trained.items()}
            states = {name: optimizer.state.get(each, {}) for name, each in trained.items()}
            described["optimizers"].append(states)
        return described

    @torch.no_grad()
    def _restore_own(self, saved: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
        """Restores this rank's buffers, parameters and optimizer state that differ from rank 0's.

        `saved` is a result of `describe`, and `tensors` has the module's tensors by name.
        """
        for name, value in saved.get("own", {}).items():
            if name in tensors:
                _fill(tensors[name], value)
            if name in self._frozen:
                self._frozen[name] = -1
        states = zip(self._trainer.optimizers, saved.get("optimizers", ()), strict=False)
        for optimizer, by_name in states:
            for name, own in by_name.items():
                loaded = optimizer.state[tensors[name]]
                for key, value in own.items():
                    like = loaded.get(key, tensors[name])
                    loaded[key] = value.to(like.device) if torch.is_tensor(value) else value


def _is_before_statistics_epoch(trainer: Any) -> bool:
    """Returns whether the next epoch is the one in which weight averaging updates BatchNorm.

    `StochasticWeightAveraging` computes no gradients in that epoch, but the optimizer still steps
    once, with the previous step's gradients. A checkpoint just before it has to hold those.
    """
    return any(
        each._model_contains_batch_norm and trainer.current_epoch == each.swa_end + 1
        for each in builtin_callbacks(trainer, "StochasticWeightAveraging")
    )


def _fill(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if tensor.shape == value.shape:
        tensor.copy_(value)
    else:
        tensor.data = value.to(tensor.device)


def _checksum(tensor: torch.Tensor) -> str:
    """Returns a cheap fingerprint of a tensor, from its version counter and some of its bytes."""
    values = tensor.detach()
    values = values.to_dense() if values.is_sparse else values
    words = values.reshape(-1).view(torch.uint8)
    step = len(words) // _BYTES_COMPARED | 1  # odd, so that it meets every byte of a number
    return repr((tensor._version, zlib.crc32(bytes(words[::step].tolist()))))


def _refusal(what: str, key: str, where: str) -> UsageError:
    """Returns the `UsageError` for a weight that only the module or only the checkpoint has.

    `key` is the weight's name. `what` and `where` are the words before and after it in the message.
    """
    return UsageError(
        f"{what} {key} {where}, and a resume cannot load it. Create it in __init__, setup, "
        "configure_model or on_train_start, or again in on_load_checkpoint. If the script has been "
        "edited, undo that, or start a new run under another checkpoint.path"
    )
