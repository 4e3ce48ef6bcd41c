"""Keeps the last step's weights if `on_train_end` replaces them, as weight averaging does.

The final checkpoint has the weights that this hook left. If the user then gives the run more steps,
it has to go on from the earlier ones, which belong with the optimizer's state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.lightning._builtins import builtin_callbacks, defined_by_lightning, is_builtin
from laststep.torch._changes.digests import digest
from laststep.torch._checkpoint.tensors import is_sharded

FILE = "last-weights.pt"
MAX_COPIED_BYTES = 4 << 30
"""The size up to which the weights are copied to the host, in case a hook replaces them."""


class LastWeights:
    """Holds rank 0's copy of the tensors that `on_train_end` replaced, for the final checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._replaced: list[str] = []
        self._copies: dict[str, torch.Tensor] = {}

    def _tensors(self) -> dict[str, Any]:
        module = self._trainer.lightning_module
        return dict(module.named_parameters()) | dict(module.named_buffers())

    def end_training(self, call_hooks: Callable[[], None]) -> None:
        """Calls the `on_train_end` hooks, and keeps the old value of each weight they change."""
        trainer, tensors = self._trainer, self._tensors()
        averagers = ("WeightAveraging", "StochasticWeightAveraging")
        averages = any(builtin_callbacks(trainer, name) for name in averagers)
        hooks = [each.on_train_end for each in (trainer.lightning_module, *trainer.callbacks)]
        if not averages and all(map(defined_by_lightning, hooks)):
            call_hooks()
            return
        before, copies = {name: digest(each) for name, each in tensors.items()}, {}
        fits = averages or sum(each.nbytes for each in tensors.values()) <= MAX_COPIED_BYTES
        is_whole = not (
            is_builtin(trainer.strategy, "FSDPStrategy") or any(map(is_sharded, tensors.values()))
        )
        if fits and is_whole and trainer.global_rank == 0:
            copies = {name: each.detach().to("cpu", copy=True) for name, each in tensors.items()}
        call_hooks()
        now = self._tensors()
        self._replaced = [n for n in before if n in now and digest(now[n]) != before[n]]
        self._copies = {name: copies[name] for name in self._replaced if name in copies}

    def save(self, checkpoint: Checkpoint) -> list[str]:
        """Saves the old value of each weight that `on_train_end` changed, and returns the names."""
        if self._copies:
            torch.save(self._copies, checkpoint.directory / FILE)
        return self._replaced

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, replaced: list[str], trains: bool) -> None:
        """Undoes what `on_train_end` did to the weights, if a finished run is to train further.

        `replaced` names the weights that the hook changed, and `trains` says whether steps are
        left. If none are, the old values are only kept for the next save. Raises `UsageError` if
        they are needed and the checkpoint lacks them.
        """
        path = checkpoint.directory / FILE
        copies: Mapping[str, Any] = torch.load(path, "cpu", mmap=True) if path.exists() else {}
        if not trains:
            self._replaced = replaced
            self._copies = dict(copies) if self._trainer.global_rank == 0 else {}
        elif replaced and not copies:
            raise UsageError(
                f"on_train_end replaced {replaced[0]} when this run ended, so the weights that "
                "more steps would go on from are gone. Undo the edit, or start a new run from "
                "these weights under another checkpoint.path"
            )
        else:
            tensors = self._tensors()
            for name, value in copies.items():
                tensors[name].copy_(value)
