"""Decides whether each rank saves its own shards, and finds what FSDP or DeepSpeed has wrapped."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from laststep._adapters import packages
from laststep._runtime import peers
from laststep.torch import State
from laststep.torch._changes.attributes import SavedElsewhere
from laststep.torch._state.items import Module
from laststep.torch._state.optimizers import OpaqueOptimizer
from laststep.transformers._checkpoint import trainer_files

_accelerate = packages.require("accelerate")

_ABLE_RANKS = "laststep/transformers/ranks-that-save-shards"


class FsdpState(State):
    """A State with the Trainer's model and optimizer as items, beside its `AttributesOf` items.

    As with those, a load may follow the callbacks' `on_train_begin`, and the adapter applies edited
    hyperparameters itself. The attributes named in `ignore` are never saved.
    """

    def __init__(self, ignore: Iterable[str], /, **items: Any) -> None:
        super().__init__(**items)
        _skip_attributes(self, (Module, OpaqueOptimizer), ignore)

    def on_join(self) -> None:
        """Records the items as they were built."""
        super().on_join()
        self._run_changes()._hyperparameters.clear()


def engine_state(ignore: Iterable[str], /, **items: Any) -> State:
    """Returns a State with a DeepSpeed engine, whose model's attributes in `ignore` are skipped."""
    state = State(**items)
    _skip_attributes(state, (Module,), ignore)
    return state


def _skip_attributes(state: State, kinds: tuple[type, ...], ignore: Iterable[str]) -> None:
    """Makes a State treat the attributes of these kinds of item as it does an `AttributesOf`'s."""
    for item in state._items.all:
        if isinstance(item, kinds):
            known = item.saved_elsewhere or SavedElsewhere()
            names = known.names.union(ignore)
            item.saved_elsewhere = dataclasses.replace(known, weights=True, names=names)


def suits(trainer: Any) -> bool:
    """Returns whether the Trainer has FSDP or DeepSpeed, and nothing that needs its usual files."""
    is_scripts = trainer_files.own_saver(trainer) or trainer_files.has_own_files(trainer)
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled) and not is_scripts


def offer() -> None:
    """Tells the other ranks that this one can save its own shards."""
    _add(1)


def all_have_offered(world_size: int) -> bool:
    """Returns whether every rank has called `offer`. Call it after a barrier.

    A rank of release 0.1.0 does not, and waits in the collectives of the Trainer's own save.
    """
    return _add(0) % world_size == 0


def _add(count: int) -> int:
    if not (distributed := peers.torch_distributed()):
        return 0
    return int(distributed.distributed_c10d._get_default_store().add(_ABLE_RANKS, count))


def plain_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer inside Accelerate's wrapper."""
    is_wrapped = isinstance(optimizer, _accelerate.optimizer.AcceleratedOptimizer)
    return optimizer.optimizer if is_wrapped else optimizer


def optimizer_of(trainer: Any) -> Any:
    """Returns the Trainer's optimizer without the wrappers of Accelerate and DeepSpeed."""
    if trainer.is_deepspeed_enabled:
        return getattr(trainer.deepspeed, "basic_optimizer", None)
    return plain_optimizer(trainer.optimizer)


def scheduler_of(trainer: Any) -> Any:
    """Returns the Trainer's scheduler without Accelerate's wrapper."""
    scheduler = trainer.lr_scheduler
    is_wrapped = isinstance(scheduler, _accelerate.scheduler.AcceleratedScheduler)
    return scheduler.scheduler if is_wrapped else scheduler


def model_of(trainer: Any) -> Any:
    """Returns what a State takes as the model: DeepSpeed's engine, or the model under FSDP."""
    return trainer.deepspeed if trainer.is_deepspeed_enabled else trainer.model
