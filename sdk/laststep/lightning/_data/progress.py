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
    """Saves and restores a fit's loaders, its position in the epoch and the epoch's metrics.

    To follow them, it wraps the methods with which Lightning's loops build and read loaders.
    """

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
        """Wraps the method with which Lightning loads the loaders' states before it first iterates.

        On a resume it drops those states, which are rank 0's, since each rank restores its own. It
        also swaps in empty loaders, so that Lightning reads no data before `Position` tracks it.
        """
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
        """Returns whether this batch completes a round of gradient accumulation.

        It replaces Lightning's own test, which always counts from the epoch's first batch. After a
        resume with other batch settings, the count has to start at the resumed batch.
        """
        batches = self._counts.ready - self._accumulating_from
        return bool(batches % self._trainer.accumulate_grad_batches == 0)

    def _zero_grad(self, method: Method, batch: int, optimizer: Any) -> Any:
        """Makes Lightning zero the gradients at the first batch of each round of accumulation.

        It wraps `_make_zero_grad_fn`, and shifts the batch index if a resume has moved the start of
        those rounds.
        """
        return method(batch - self._accumulating_from, optimizer)

    # Resuming, in the order of the calls.

    def expect(self, saved: Mapping[str, Any], step: int, may_unpickle: bool) -> None:
        """Tells the loaders that the run is resuming, so that they are built as in the saved run.

        `saved` is what `describe` returned at `step`. `may_unpickle` allows pickled attributes of
        the datasets to be loaded later.
        """
        self._is_resuming, self._resumed_step, self._may_unpickle = True, step, may_unpickle
        for kind, reloaded in zip(self.loaders, saved.get("reloaded", (None, None)), strict=True):
            built = (
                saved["builds"][kind]
                if "builds" in saved
                else _build_from_old_format(saved, kind, reloaded)
            )
            self.loaders[kind].expect(built)

    def is_resized(self, saved: Mapping[str, Any]) -> bool:
        """Returns whether an epoch now has more or fewer batches than it had in the saved run.

        It compares the loaders as each run first built them.
        """
        return bool(saved.get("first epoch's batches", self._first_length) != self._first_length)

    def catch_up(self, saved: Mapping[str, Any], checkpoint: Checkpoint) -> None:
        """Rebuilds the loaders as the saved run last built them, and restores their state.

        For a checkpoint in mid-epoch, the training loaders' state is left to `resume_in_epoch`.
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
        """Moves the training loaders to the saved batch, and sets Lightning's batch counters."""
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
        """Restores the attributes that the script's hooks had set on the `train` or `val` datasets.

        `packed` has their saved values. One that could not be pickled is reported as a difference.
        """
        for name in self.loaders[kind].datasets.restore(packed, self._may_unpickle):
            findings.note_difference(
                name,
                self._resumed_step,
                "a hook assigned an object that cannot be pickled. Have the hook set a number, "
                "and the dataset choose the object by that",
            )


class _ValidationIterator:
    """Wraps the validation iterator, to mark the time during which a batch is being loaded.

    What a dataset changes in itself during that time is then not saved as a hook's change.
    """

    def __init__(self, batches: Any, datasets: DatasetChanges) -> None:
        self._batches, self._datasets = batches, datasets

    def __next__(self) -> Any:
        with self._datasets.loading():
            return next(self._batches)


def _build_from_old_format(saved: Mapping[str, Any], kind: str, reloaded: Any) -> dict[str, Any]:
    """Returns the equivalent of `Loaders.describe` for a checkpoint of laststep 0.1.0.

    Such a checkpoint has only the random generators' states from when the loaders were built.
    """
    random = saved.get("at_build", {}).get(kind)
    build = random and {"number": 1, "epoch": None, "random": random, "scalars": None}
    return {"first": build, "last": build, "reloaded": reloaded}
