"""Loads the LightningModule, optimizers and callbacks in the order that an exact resume needs.

Lightning loads the module and the callbacks, and only then runs `on_fit_start` and
`on_train_start`, which may overwrite what was loaded. So the optimizers, the attributes and any
weights that those hooks set are loaded after them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from laststep._adapters import trainers
from laststep.checkpoint import Checkpoint
from laststep.lightning._builtins import builtin_callbacks
from laststep.lightning._model.attributes import WITH_SHARDS, Attributes
from laststep.lightning._model.optimizers import Optimizers
from laststep.lightning._model.weights import Weights
from laststep.lightning._writing import META_FILE, keep_own_path
from laststep.torch._parallel.ddp import DdpWrappers

Method = Callable[..., Any]


class Model:
    """Saves and restores a fit's weights, optimizers and attributes.

    Create it before a checkpoint is loaded. A resume calls `begin_loading`, `before_start_up`,
    `find_replicas`, `after_start_up` and `finish_loading`, in that order. A new run skips the
    first, and calls `start` in place of the last.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_sharded = trainer.strategy.restore_checkpoint_after_setup
        self._weights = None if self._is_sharded else Weights(trainer)
        self.attributes = Attributes(trainer)
        self._optimizers: Optimizers | None = None
        self._replicas = DdpWrappers({})
        self._may_unpickle = False
        self._from_ckpt_path = False
        """Whether the run began from a `ckpt_path`, which Lightning loads in its own order."""
        self._load_optimizers: Callable[[Mapping[str, Any]], None] = lambda _: None

    def describe(self) -> dict[str, Any]:
        """Returns the weight, optimizer and DDP state that Lightning's checkpoint lacks."""
        assert self._optimizers
        return {
            "adopted": self._from_ckpt_path,
            "ddp": self._replicas.describe(),
            "optimizers": self._optimizers.describe(),
            "weights": self._weights.describe() if self._weights else {},
        }

    def check_first_step(self) -> None:
        """Raises `UsageError` if the first step has added a weight that a resume could not load.

        After a resume, it also reports saved attributes that the step has not recreated.
        """
        if self._weights:
            self._weights.check_first_step()
        self.attributes.check_first_step()

    def mark_from_ckpt_path(self) -> None:
        """Records that the run started from the `ckpt_path` argument of `trainer.fit()`."""
        self._from_ckpt_path = True
        if self._is_sharded:  # the strategy has been set up already
            self._note_optimizers()

    def _note_optimizers(self) -> None:
        self._optimizers = Optimizers(self._trainer)
        self.attributes.note_optimizers()

    def begin_loading(
        self, restore: Method, path: Path, weights_only: bool, patches: trainers.Patches
    ) -> None:
        """Has Lightning's `restore` load the module and callbacks, and defers the optimizers."""
        trainer = self._trainer
        self._may_unpickle = not weights_only
        strategy, connector = trainer.strategy, trainer._checkpoint_connector
        with trainers.Patches() as loading:
            if self._weights:
                loading.wrap(strategy, "load_model_state_dict", self._weights.load_what_exists)
            else:
                loading.set(strategy, "load_checkpoint", _load_all_but_shards)
            restore(str(path), weights_only)
        self.attributes.before_start_up()
        loaded = [connector._loaded_checkpoint]
        restore_optimizers = connector.restore_optimizers_and_schedulers
        patches.set(connector, "restore_optimizers_and_schedulers", lambda: None)
        # Both would change the optimizers in `on_fit_start`, before they are noted as built.
        for callback in builtin_callbacks(trainer, "BaseFinetuning"):
            callback._restarting = False
        for callback in builtin_callbacks(trainer, "StochasticWeightAveraging"):
            patches.set(callback, "_clear_schedulers", lambda _: None)

        def load_optimizers(saved: Mapping[str, Any]) -> None:
            if self._is_sharded and not saved.get(WITH_SHARDS):  # else they come with attributes
                with_state = saved.get("optimizers", {}).get("with state")
                _load_shards(trainer, path, weights_only, with_state)
            with trainers.Patches() as loading:
                loading.set(connector, "_loaded_checkpoint", loaded.pop())
                restore_optimizers()

        self._load_optimizers = load_optimizers

    def before_start_up(self, saved: Mapping[str, Any] | None) -> None:
        """Records the weights before `on_fit_start` and `on_train_start` can change them.

        Call it once the Trainer's strategy is set up. `saved` is `None` in a new run.
        """
        if self._weights:
            self._weights.before_start_up(saved and saved.get("weights", {}))
        if self._from_ckpt_path:
            self._note_optimizers()

    def find_replicas(self, saved: Mapping[str, Any] | None, same_ranks: bool) -> None:
        """Finds the model's `DistributedDataParallel` wrappers. All ranks must call it together.

        On a resume with as many ranks as before (`same_ranks`), it also restores the order of their
        gradient buckets from `saved`.
        """
        self._replicas = DdpWrappers({"model": self._trainer.model})
        if saved and same_ranks:
            self._replicas.restore(saved["ddp"], self._trainer.global_step)

    def after_start_up(self) -> None:
        """Records the optimizers and attributes after `on_train_start`, to detect later changes."""
        if not self._from_ckpt_path:
            self._note_optimizers()
        self.attributes.after_start_up(self._replicas.hook_states())

    def start(self) -> None:
        """Records which weights `on_fit_start` and `on_train_start` have set, in a new run.

        A resume runs those hooks again, so it has to load these weights after them.
        """
        if self._weights:
            self._weights.after_start_up(None, same_ranks=False)

    def finish_loading(
        self, saved: Mapping[str, Any], checkpoint: Checkpoint, *, trains: bool, is_edited: bool
    ) -> None:
        """Loads the optimizers, attributes and remaining weights, once `on_train_start` has run.

        `trains` says whether steps are left; only then are edited hyperparameters applied.
        `is_edited` says that the Trainer's arguments or an epoch's length have changed.
        """
        assert self._optimizers
        described = saved.get("optimizers", {})
        if described.get("new optimizers"):  # `configure_optimizers` may read which phase this is
            self.attributes.load_scalars(saved)
        self._optimizers.load(described, lambda: self._load_optimizers(saved))
        if self._weights:
            same_ranks = checkpoint.world_size == self._trainer.world_size
            self._weights.after_start_up(saved.get("weights"), same_ranks)
        self.attributes.load(checkpoint, saved, is_edited, self._may_unpickle)
        if trains:
            self._optimizers.apply_edits(described)


def _load_all_but_shards(path: str, weights_only: bool | None = None) -> Any:
    """Reads a checkpoint without its sharded tensors, which are loaded later."""
    file = Path(path, META_FILE) if Path(path).is_dir() else path
    return torch.load(file, "cpu", weights_only=weights_only, mmap=True)


def _load_shards(
    trainer: Any, path: Path, weights_only: bool, with_state: list[str] | None
) -> None:
    """Loads a sharded module and its optimizers, which Lightning does in one call."""
    module = trainer.lightning_module
    module.zero_grad()
    trainable = {each: each.requires_grad for each in module.parameters()}
    # PyTorch expects an optimizer's state for just those parameters that require a gradient.
    for name, parameter in module.named_parameters() if with_state is not None else ():
        parameter.requires_grad_(name in (with_state or ()))
    with trainers.Patches() as patches:
        keep_own_path(trainer.strategy, path, patches)
        trainer.strategy.load_checkpoint(path, weights_only=weights_only)
    for parameter, flag in trainable.items():
        parameter.requires_grad_(flag)
