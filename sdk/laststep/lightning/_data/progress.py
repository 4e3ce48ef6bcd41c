"""Saves and restores how far a fit has got: its loaders, its batch and its epoch's metrics."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from laststep._adapters import trainers
from laststep._resume_check import findings
from laststep.checkpoint import Checkpoint
from laststep.lightning._data import layout
from laststep.lightning._data.epoch_metrics import EpochSums
from laststep.lightning._data.loaders import Loaders
from laststep.lightning._data.position import Position
from laststep.lightning._data.stateful_loaders import require_resumable_workers
from laststep.torch._trainers.dataset_changes import DatasetChanges, pack

Method = Callable[..., Any]


class Progress:
    """Wraps the data methods of Lightning's loops, to track and resume one fit's epochs."""

    def __init__(self, trainer: Any, patches: trainers.Patches) -> None:
        self._trainer, self._patches = trainer, patches
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.loaders = {kind: Loaders(trainer, kind) for kind in ("train", "val")}
        self.position = Position(trainer, self.loaders["train"])
        self.sums = EpochSums(trainer)
        self._is_resuming = self._may_unpickle = False
        self._first_length: float = 0
        """The number of batches in the first epoch, as this attempt has built its loaders."""
        self._resumed_step = 0
        self._accumulating_from = 0
        """The batch of this epoch from which `accumulate_grad_batches` is counted."""
        for loaders in self.loaders.values():
            patches.callback(loaders.close)
        patches.wrap(self._loop, "setup_data", self._build_training_loaders)
        patches.wrap(self._loop, "_load_combined_loader_states", self._before_first_iter)
        patches.wrap(self._epoch_loop.val_loop, "setup_data", self.loaders["val"].setup_data)
        patches.wrap(self._epoch_loop.val_loop, "reset", self._start_validation)
        patches.wrap(self._epoch_loop, "_accumulated_batches_reached", self._ends_group)
        patches.wrap(self._epoch_loop.automatic_optimization, "_make_zero_grad_fn", self._zero_grad)

    @property
    def _counts(self) -> Any:
        return self._epoch_loop.batch_progress.current

    def describe(self, mid_epoch: bool) -> dict[str, Any]:
        """Returns the state of the loaders, datasets and epoch metrics, for a checkpoint."""
        validation = self.loaders["val"].tracked
        return {
            "builds": {kind: each.describe() for kind, each in self.loaders.items()},
            "datasets": {
                kind: pack(each.datasets.changes()) for kind, each in self.loaders.items()
            },
            "data": self.position.describe(self._counts.ready if mid_epoch else None),
            "validation": [each and each.describe(None) for each in validation],
            "first epoch's batches": self._first_length,
            "accumulate": self._trainer.accumulate_grad_batches,
            "accumulating_from": self._accumulating_from,
            **(self.sums.describe() if mid_epoch else {"sums": {}}),
        }

    def check_first_step(self) -> None:
        """Raises `UsageError` if the first batches show that a loader cannot be resumed."""
        for loader in (each for loaders in self.loaders.values() for each in loaders.all):
            require_resumable_workers(loader)

    def begin_epoch(self) -> None:
        """Records Lightning's batch count at the start of an epoch that is not being resumed."""
        self._accumulating_from = 0
        self.position.count_from(self._counts.ready)

    # Lightning's methods.

    def _build_training_loaders(self, method: Method) -> None:
        def build() -> None:
            try:
                method()
            finally:
                self.position.release_loaders()

        if self.loaders["train"].setup_data(build):
            self._first_length = self._first_length or self._loop.max_batches
            self.position.attach(self._is_resuming)

    def _before_first_iter(self, load_loaders: Method) -> None:
        """Keeps Lightning from loading rank 0's loader states, and from iterating too early."""
        if self._is_resuming:  # Lightning has rank 0's states, and each rank has its own
            self._loop._combined_loader_states_to_load = []
        load_loaders()
        self.position.hold_back_loaders()

    def _start_validation(self, method: Method) -> None:
        with self.loaders["val"].datasets.loading():
            method()
        fetcher = self._epoch_loop.val_loop._data_fetcher
        fetcher.iterator = _ValidationIterator(fetcher.iterator, self.loaders["val"].datasets)

    def _ends_group(self, _: Method) -> bool:
        """Returns whether this batch is the last of those whose gradients are accumulated for a
        step.
        """
        batches = self._counts.ready - self._accumulating_from
        return bool(batches % self._trainer.accumulate_grad_batches == 0)

    def _zero_grad(self, method: Method, batch: int, optimizer: Any) -> Any:
        """Makes Lightning clear the gradients at the first batch of each accumulated step."""
        return method(batch - self._accumulating_from, optimizer)

    # Resuming, in the order of the calls.

    def expect(self, saved: Mapping[str, Any], step: int, may_unpickle: bool) -> None:
        """Prepares to build the loaders as the saved run did."""
        self._is_resuming, self._resumed_step, self._may_unpickle = True, step, may_unpickle
        for kind, reloaded in zip(self.loaders, saved.get("reloaded", (None, None)), strict=True):
            built = (
                saved["builds"][kind]
                if "builds" in saved
                else _build_from_old_format(saved, kind, reloaded)
            )
            self.loaders[kind].expect(built)

    def is_resized(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether the first epoch has another number of batches than in the saved run."""
        return bool(saved.get("first epoch's batches", self._first_length) != self._first_length)

    def catch_up(self, saved: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        """Rebuilds the saved run's loaders, and restores their state unless it was saved in
        mid-epoch.
        """
        trainer, validation = self._trainer, self.loaders["val"]
        self.loaders["train"].catch_up()
        trainer.validating = True
        validation.catch_up()
        trainer.training = True
        for loader in validation.all if saved.get("validated") else ():
            if getattr(loader, "persistent_workers", False):
                iter(loader)  # only the first one draws a seed
        exactly = checkpoint.world_size == trainer.world_size
        validation.resume_tracked(saved.get("validation", ()), exactly)
        self._assign("val", saved.get("datasets", {}).get("val", {}))
        if saved["mid_epoch"]:
            if checkpoint.rank < checkpoint.world_size:
                self.sums.restore(saved, self._patches)
            return
        self._assign("train", saved.get("datasets", {}).get("train", {}))
        self.position.resume_between_epochs(saved["data"], checkpoint.world_size)
        if trainer.current_epoch == 0:  # only later epochs call `iter()`
            iter(self._loop._data_fetcher)
        self._is_resuming = False

    def resume_in_epoch(self, saved: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        """Starts the loaders at the saved batch, and sets Lightning's counts to match."""
        counts, before = self._counts, self._counts.ready
        data, at_save = saved["data"], saved.get("datasets", {}).get("train", {})
        loaders, old_size = self.loaders["train"], checkpoint.world_size
        self._assign("train", at_save)  # a hook may have changed a dataset's length
        changes = layout.changes(self._trainer, loaders.all, data, old_size)
        loaders.datasets.undo()
        self._assign("train", data.get("datasets", {}))  # as DataLoader workers saw them
        batches = self.position.resume_in_epoch(data, before, old_size, changes)
        self._assign("train", at_save)
        counts.ready = counts.started = counts.processed = counts.completed = batches
        is_same = batches == before and saved["accumulate"] == self._trainer.accumulate_grad_batches
        self._accumulating_from = saved.get("accumulating_from", 0) if is_same else batches
        self._is_resuming = False

    def _assign(self, kind: str, packed: Mapping[Any, Any]) -> None:
        """Restores what hooks had assigned to the datasets, and reports what could not be
        pickled.
        """
        for name in self.loaders[kind].datasets.restore(packed, self._may_unpickle):
            findings.note_difference(
                name,
                self._resumed_step,
                "a hook assigned an object that cannot be pickled. Have the hook set a number, "
                "and the dataset choose the object by that",
            )


class _ValidationIterator:
    """Wraps a validation's iterator, to tell a dataset's own changes from those made by hooks."""

    def __init__(self, batches: Any, datasets: DatasetChanges) -> None:
        self._batches, self._datasets = batches, datasets

    def __next__(self) -> Any:
        with self._datasets.loading():
            return next(self._batches)


def _build_from_old_format(saved: Mapping[str, Any], kind: str, reloaded: Any) -> dict[str, Any]:
    """Describes the loaders' builds for a checkpoint of release 0.1.0, which has only
    generators.
    """
    random = saved.get("at_build", {}).get(kind)
    build = random and {"number": 1, "epoch": None, "random": random, "scalars": None}
    return {"first": build, "last": build, "reloaded": reloaded}
