"""Builds the training and validation loaders of a resumed run as the saved run had built them.

`train_dataloader()` and `val_dataloader()` may draw random numbers, read the epoch or read an
attribute that changes. So a resume calls them under the conditions of the call that it repeats.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from laststep._adapters import trainers
from laststep.lightning._data.stateful_loaders import is_stateful, watch_workers
from laststep.torch import _random
from laststep.torch._sources.tracked_loader import TrackedLoader, can_track
from laststep.torch._trainers.dataset_changes import DatasetChanges

Build = Mapping[str, Any]
"""What a call of `train_dataloader()` or `val_dataloader()` could read, kept to repeat the call.

It has the call's `number`, the `epoch`, the `random` generators' states, and the `scalars`: the
attributes of the module and the data module that the run had changed.
"""
_LIGHTNING_ATTRIBUTES = ("training", "_current_fx_name")


class Loaders:
    """Builds either the training or the validation loaders of a fit, and tracks their state.

    `kind` is `train` or `val`. On a resume, it calls the script's `train_dataloader()` or
    `val_dataloader()` with the epoch, attributes and random state that the saved run's call had.
    """

    def __init__(self, trainer: Any, kind: str) -> None:
        self._trainer, self._kind, self._patches = trainer, kind, trainers.Patches()
        self._loop = trainer.fit_loop if kind == "train" else trainer.fit_loop.epoch_loop.val_loop
        self.tracked: list[TrackedLoader | None] = []
        """The `TrackedLoader` that follows each plain DataLoader, or `None` for another loader."""
        self.datasets = DatasetChanges()
        self._first: Build | None = None
        self._last: Build | None = None
        self._saved: Mapping[str, Any] | None = None
        self._scalars_as_built: dict[tuple[str, str], Any] = {}

    @property
    def all(self) -> list[Any]:
        """Returns the loop's loaders, or an empty list if they have not been built yet."""
        combined = self._loop._combined_loader
        return [] if combined is None else combined.flattened

    def on_join(self) -> None:
        """Records the module's and data module's scalar attributes, before a checkpoint loads."""
        self._scalars_as_built = self._scalars()

    def close(self) -> None:
        """Stops tracking the loaders."""
        for tracked in filter(None, self.tracked):
            tracked.close()
        self.tracked = []
        self._patches.close()

    def describe(self) -> dict[str, Any]:
        """Returns the conditions under which the loaders were first and last built, for a save.

        They are the epoch, the random generators' states and the changed scalar attributes at those
        calls of `train_dataloader()` or `val_dataloader()`.
        """
        reloaded = getattr(self._loop, f"_last_{self._kind}_dl_reload_epoch")
        return {"first": self._first, "last": self._last, "reloaded": reloaded}

    def expect(self, saved: Mapping[str, Any]) -> None:
        """Arranges for the loaders to be built next as the saved run first built them.

        `saved` is a result of `describe`. If that run reloaded its loaders, `catch_up` later builds
        them again as it last did.
        """
        self._saved = saved

    def setup_data(self, method: Callable[[], None]) -> bool:
        """Builds the loaders if they are missing or due for a reload, and returns whether it did.

        It wraps `method`, Lightning's `setup_data`. On a resume, that runs with the epoch,
        attributes and random state that it had in the saved run.
        """
        loop, saved = self._loop, self._saved
        if loop._combined_loader is not None and (
            saved is not None or not getattr(loop, f"_should_reload_{self._kind}_dl")
        ):
            return False
        if saved is not None and (build := saved["first"] if self._last is None else saved["last"]):
            with self._conditions_of(build):
                method()
        else:
            build = self._conditions_now()
            method()
        if loop._combined_loader is None:
            return False
        self._first, self._last = self._first or build, build
        self._track()
        return True

    def catch_up(self) -> None:
        """Rebuilds the loaders as the saved run last built them, unless they match already."""
        saved = self._saved
        assert saved is not None
        last = saved["last"]
        if not (last and self._last is saved["first"] and last["number"] == 1):
            self._loop._combined_loader, self._last = None, last
            if last:
                self._loop.setup_data()
        self._first, self._last, self._saved = saved["first"], last, None
        setattr(self._loop, f"_last_{self._kind}_dl_reload_epoch", saved["reloaded"])

    def resume_tracked(self, saved: Iterable[Mapping[str, Any] | None], exactly: bool) -> None:
        """Restores the state that each ordinary DataLoader carries from one epoch to the next.

        `saved` has a result of `TrackedLoader.describe` for each loader. If `exactly` is false, as
        after a resize, DataLoader workers start afresh, and samplers get back only their integer
        attributes.
        """
        for tracked, described in zip(self.tracked, saved, strict=False):
            if tracked and described:
                counts = {k: v for k, v in described["attributes"].items() if type(v) is int}
                afresh = {"attributes": counts, "seed": None, "reused": False, "first_states": ()}
                tracked.resume(described if exactly else {**described, **afresh})

    def _track(self) -> None:
        """Gives each new ordinary DataLoader a `TrackedLoader`, which follows its state.

        It closes the `TrackedLoader` of each loader that is no longer in use.
        """
        earlier = {id(each.loader): each for each in self.tracked if each}
        for loader in self.all:
            if not _is_plain(loader):
                watch_workers(loader, self._patches)
        self.tracked = [
            (earlier.pop(id(loader), None) or TrackedLoader(loader)) if _is_plain(loader) else None
            for loader in self.all
        ]
        for unused in earlier.values():
            unused.close()
        self.datasets.follow(self.all)

    def _holders(self) -> dict[str, Any]:
        """Returns the module and the data module, whose attributes a dataloader hook may read."""
        return {"module": self._trainer.lightning_module, "datamodule": self._trainer.datamodule}

    def _scalars(self) -> dict[tuple[str, str], Any]:
        return {
            (key, name): value
            for key, holder in self._holders().items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if type(value) in (bool, int, float, str) and name not in _LIGHTNING_ATTRIBUTES
        }

    def _set_scalars(self, scalars: Mapping[tuple[str, str], Any]) -> None:
        holders = self._holders()
        for (key, name), value in scalars.items():
            if holders[key] is not None:
                vars(holders[key])[name] = value

    def _conditions_now(self) -> Build:
        built = self._scalars_as_built
        return {
            "number": self._last["number"] + 1 if self._last else 1,
            "epoch": self._trainer.current_epoch,
            "random": _random.capture(),
            "scalars": dict(self._scalars().items() - built.items()) if built else {},
        }

    @contextlib.contextmanager
    def _conditions_of(self, build: Build) -> Iterator[None]:
        """Recreates, within the `with` block, the conditions under which loaders were once built.

        `build` has the epoch, scalar attributes and random generator states of that time.
        Afterwards it undoes the block's changes to the scalars and lists of the LightningModule and
        data module.
        """
        trainer, scalars = self._trainer, self._scalars()
        state = copy.deepcopy(trainer.datamodule.state_dict()) if trainer.datamodule else None
        holders = [vars(each) for each in self._holders().values() if each is not None]
        lists = [(each, list(each)) for h in holders for each in h.values() if type(each) is list]
        _random.restore(build["random"])
        if build["scalars"] is not None:
            self._set_scalars(self._scalars_as_built | build["scalars"])
        with at_epoch(trainer, trainer.current_epoch if build["epoch"] is None else build["epoch"]):
            yield
        # What the call has changed, it had changed before the checkpoint too.
        self._set_scalars(scalars)
        for changed, contents in lists:
            changed[:] = contents
        if state:
            trainer.datamodule.load_state_dict(state)


@contextlib.contextmanager
def at_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Makes `trainer.current_epoch` return `epoch` within the block."""
    with trainers.Patches() as patches:
        for count in ("processed", "completed"):
            patches.set(trainer.fit_loop.epoch_progress.current, count, epoch)
        yield


def _is_plain(loader: Any) -> bool:
    """Returns whether `loader` is a DataLoader with PyTorch's own iterator and no `state_dict`."""
    inherits_iter = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    return can_track(loader) and inherits_iter and not is_stateful(loader)
