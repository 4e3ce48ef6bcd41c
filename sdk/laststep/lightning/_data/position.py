"""Saves and restores the position in an epoch's training data.

Lightning restores the count of batches but starts the loader anew, so the epoch would repeat its
first batches and miss its last. There are three ways back to the position. A single plain
DataLoader skips indices. Loaders with a complete state of their own load it. All others are
replayed: read again from the start of the epoch, with the same random draws.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from laststep.lightning._data import layout
from laststep.lightning._data.loaders import Loaders
from laststep.lightning._data.rebatching import EpochRemainder, shuffle_state
from laststep.lightning._data.stateful_loaders import has_complete_state, is_stateful
from laststep.torch import _random
from laststep.torch._data.loader import Loader, end_epoch
from laststep.torch._sources.held_generators import DrawLog, HeldGenerators
from laststep.torch._sources.tracked_loader import TrackedLoader
from laststep.torch._trainers.dataset_changes import pack


class Position:
    """Tracks how far the training loaders have got in an epoch, and returns there on a resume.

    It is a proxy for the loaders: Lightning's data fetcher iterates over it in their place.
    """

    def __init__(self, trainer: Any, loaders: Loaders) -> None:
        self._trainer, self._loop, self._loaders = trainer, trainer.fit_loop, loaders
        self._combined: Any = None
        self._real_loaders: list[Any] = []
        self._counters_as_built: list[dict[str, int]] = []
        self._was_iterated = False
        self._is_past_start = False
        """Whether the next `iter()` begins in mid-epoch, so no resume can read this epoch again."""
        self._epoch_start: dict[str, Any] = {}
        """The random generators, datasets and loader states at the start of this epoch."""
        self._draws: DrawLog | None = None
        """The log of this epoch's random draws, if a resume may have to read the epoch again."""
        self._saved_draws: Mapping[str, Any] | None = None
        self._before_read_ahead: dict[str, Any] | None = None
        """The loaders' states before Lightning prefetched a stream's next batch, or `None`."""
        self._remainder: EpochRemainder | None = None
        """The rest of this epoch, if a new batch size or world size has made it be batched anew."""
        self._first_batch = 0
        """Lightning's batch count at the point where the loaders, or `_remainder`, began."""

    @property
    def _fetcher(self) -> Any:
        return self._loop._data_fetcher

    @property
    def _only_tracked(self) -> TrackedLoader | None:
        """Returns the training loader's `TrackedLoader`, if there is just one ordinary DataLoader.

        With several loaders, or one of another kind, it returns `None`.
        """
        return self._loaders.tracked[0] if len(self._loaders.all) == 1 else None

    @property
    def _has_complete_state(self) -> bool:
        return all(map(has_complete_state, self._loaders.all))

    @property
    def _stateful(self) -> list[Any]:
        return list(filter(is_stateful, self._loaders.all))

    # While Lightning builds the loaders.

    def hold_back_loaders(self) -> None:
        """Swaps the loaders for empty ones, so that Lightning's first `iter()` reads nothing."""
        combined = self._loop._combined_loader
        self._real_loaders = combined._flattened
        combined._flattened = [_EmptyLoader(loader) for loader in self._real_loaders]

    def release_loaders(self) -> None:
        """Puts back the loaders that `hold_back_loaders` has swapped out."""
        if self._real_loaders:
            self._loop._combined_loader._flattened, self._real_loaders = self._real_loaders, []

    def attach(self, resuming: bool) -> None:
        """Makes Lightning's data fetcher read the newly built training loaders through this object.

        It then calls `iter()` on the loaders, which `hold_back_loaders` kept Lightning from doing.
        If the run is `resuming`, that call only repeats its side effects, such as drawing a seed.
        """
        self._combined, self._fetcher._combined_loader = self._loop._combined_loader, self
        self._counters_as_built, self._was_iterated = self._counters(), False
        if not resuming:
            iter(self._fetcher)
            return
        for tracked in filter(None, self._loaders.tracked):
            # As at first, this draws a seed and starts persistent DataLoader workers.
            if not tracked.is_stream or tracked.loader.persistent_workers:
                with self._loaders.datasets.loading():
                    iter(tracked.loader)

    def count_from(self, batches: int) -> None:
        """Records how many `batches` Lightning counts as done when the epoch's loaders start.

        That is 0, unless the run began from a `ckpt_path` that was saved in mid-epoch.
        """
        self._first_batch = batches

    # What Lightning's fetcher calls.

    def __len__(self) -> int:
        return len(self._combined)

    def reset(self) -> None:
        """Shuts the DataLoader workers down."""
        self._combined.reset()

    def __iter__(self) -> Iterator[Any]:
        """Begins an epoch, and records what a resume would need in order to read it again."""
        for loader in () if self._is_past_start else self._loaders.all:
            if isinstance(loader, Loader):
                # It would otherwise have to guess whether an epoch that was cut short is over.
                end_epoch(loader)
        # An incomplete state may show only once DataLoader workers have loaded some batches.
        has_workers = any(getattr(each, "num_workers", 0) for each in self._loaders.all)
        is_replayed = not self._only_tracked and (has_workers or not self._has_complete_state)
        is_replayed, self._is_past_start = is_replayed and not self._is_past_start, False
        self._epoch_start = {
            "random": self._capture_random(),
            "datasets": self._loaders.datasets.changes(),
            "loaders": self._between_epochs() if is_replayed else None,
        }
        self._remainder, self._first_batch, self._before_read_ahead = None, 0, None
        self._draws = DrawLog(self._generators(True), self._saved_draws) if is_replayed else None
        self._was_iterated, self._saved_draws = True, None
        self._load(self._combined.__iter__)
        return self

    def __next__(self) -> Any:
        uses_states = self._stateful and (not self._draws or self._has_complete_state)
        if uses_states and self._fetcher.length is None:
            # Lightning reads a stream one batch ahead, so a resume has to read this one again.
            self._before_read_ahead = {
                "loaders": self._states(),
                "at_iter": self._capture_random(),
                "now": self._generators(False).capture(),
            }
        return self._load(self._combined.__next__)

    def _load(self, function: Any) -> Any:
        """Calls `function`, which is the training loaders' `__iter__` or `__next__`.

        If a resume would have to read this epoch again, it logs the random states that the call
        draws from.
        """
        with self._loaders.datasets.loading():
            return self._draws.call(function) if self._draws else function()

    # Saving.

    def describe(self, batches: int | None) -> dict[str, Any]:
        """Returns the training loaders' position and state, for a checkpoint.

        `batches` is how many batches of this epoch are done, or `None` between epochs.
        """
        described: dict[str, Any] = {"layout": layout.describe(self._trainer, self._loaders.all)}
        if batches is None:
            return described | self._between_epochs()
        start = self._epoch_start
        described |= {"datasets": pack(start["datasets"]), "at_iter": start["random"]}
        described["first_batch"] = self._first_batch
        if tracked := self._only_tracked:
            remainder = self._remainder and dataclasses.asdict(self._remainder)
            position = tracked.describe(batches - self._first_batch)
            return described | {"pass": position, "rest": remainder}
        described["now"] = self._generators(False).capture()
        if self._draws is not None and not self._has_complete_state:
            return described | {**start["loaders"], "draws": self._draws.describe()}
        return described | (self._before_read_ahead or {"loaders": self._states()})

    def _between_epochs(self) -> dict[str, Any]:
        """Returns the state that the loaders carry from one epoch to the next."""
        counters = zip(self._counters(), self._counters_as_built, strict=True)
        return {
            "loaders": self._states() if self._was_iterated else [],
            "tracked": [each and each.describe(None) for each in self._loaders.tracked],
            "counters": [dict(now.items() - built.items()) for now, built in counters],
            "held": self._generators(False).capture(),
        }

    def _states(self) -> list[Any]:
        return copy.deepcopy([loader.state_dict() for loader in self._stateful])

    def _counters(self) -> list[dict[str, int]]:
        """Returns the integer attributes of each custom loader that has no `state_dict`.

        Such a loader may keep its epoch number in one of them, so they are saved.
        """
        return [
            {
                name: value
                for name, value in getattr(loader, "__dict__", {}).items()
                if type(value) is int and not (tracked or is_stateful(loader))
            }
            for loader, tracked in zip(self._loaders.all, self._loaders.tracked, strict=True)
        ]

    def _generators(self, with_globals: bool) -> HeldGenerators:
        return HeldGenerators({"loaders": self._loaders.all}, with_globals)

    def _own_generators(self) -> list[torch.Generator]:
        """Returns the `torch.Generator` objects of the loaders and their samplers."""
        owners = [
            owner
            for loader in self._loaders.all
            for batches in [getattr(loader, "batch_sampler", None)]
            for owner in (loader, getattr(loader, "sampler", None), batches)
        ]
        found = (getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _capture_random(self) -> dict[str, Any]:
        return {"global": _random.capture(), "own": [g.get_state() for g in self._own_generators()]}

    def restore_random(self, saved: Mapping[str, Any]) -> None:
        """Restores the global random generators, and the loaders' own if `saved` has them."""
        _random.restore(saved["global"])
        for generator, state in zip(self._own_generators(), saved.get("own", ()), strict=False):
            generator.set_state(state)

    # Resuming. Each method may disturb the global generators.

    def resume_between_epochs(self, saved: Mapping[str, Any], old_world_size: int) -> None:
        """Makes the next `iter()` begin the epoch that follows the saved one."""
        changes = layout.changes(self._trainer, self._loaders.all, saved, old_world_size)
        layout.require_resumable_state(self._loaders.all, changes, mid_epoch=False)
        self._restore_between_epochs(saved, exactly=not changes)

    def _restore_between_epochs(self, saved: Mapping[str, Any], exactly: bool) -> None:
        for loader, state in zip(self._stateful, saved["loaders"], strict=False):
            loader.load_state_dict(state)
            self._was_iterated = True
            if self._fetcher.length is not None:
                iter(loader)  # the rest of the last epoch, whose end Lightning did not ask for
        counted = zip(self._loaders.all, saved.get("counters", ()), strict=False)
        for loader, counters in counted:
            getattr(loader, "__dict__", {}).update(counters)
        self._generators(False).restore(saved.get("held", {}))
        self._loaders.resume_tracked(saved.get("tracked", ()), exactly)

    def resume_in_epoch(
        self, saved: Mapping[str, Any], batches: int, old_world_size: int, changes: list[str]
    ) -> int:
        """Moves the training loaders to where the saved run was, `batches` into the epoch.

        Depending on what `saved` holds, it skips indices, loads the loaders' states, or reads the
        epoch again. It returns how many batches Lightning should count as done.

        `changes` lists the changes in batching and in the number of ranks since the save. If there
        are any, the result may differ from `batches`, and `UsageError` is raised unless the
        remaining samples can be identified.
        """
        loaders, tracked = self._loaders.all, self._only_tracked
        layout.require_resumable_state(loaders, changes, mid_epoch=True)
        first_batch = saved.get("first_batch", 0)
        if tracked and (changes or saved.get("rest")):
            return self._rebatch(tracked, saved, batches, changes, old_world_size)
        if "pass" in saved:
            layout.refuse_unless(tracked is not None, changes)
            assert tracked
            tracked.resume(saved["pass"], batches - first_batch)
            iter(self._fetcher)
        elif all(map(is_stateful, loaders)) and "draws" not in saved:
            for loader, state in zip(loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            self.restore_random(saved["at_iter"])
            self._is_past_start = True
            if self._fetcher.length is None:  # `iter()` reads a batch of a stream
                self._generators(False).restore(saved.get("now", {}))
            iter(self._fetcher)
            if self._fetcher.length is not None:
                self._generators(False).restore(saved.get("now", {}))
            return layout.count_for_state(self._trainer, loaders, batches) if changes else batches
        else:
            layout.refuse_unless(not changes, changes)
            replay = self._replay if "draws" in saved else self._replay_old_format
            replay(saved, batches - first_batch)
        self._first_batch = first_batch
        return batches

    def _replay(self, saved: Mapping[str, Any], batches: int) -> None:
        """Reaches the saved position by reading and dropping the epoch's first `batches` batches.

        The loaders get the same random numbers as in the saved run, so they yield the same order.
        """
        self._restore_between_epochs(saved, exactly=True)
        self._saved_draws = saved["draws"]
        iter(self._fetcher)
        self._discard(batches)
        self._generators(False).restore(saved["now"])

    def _replay_old_format(self, saved: Mapping[str, Any], batches: int) -> None:
        """Returns to the position in a checkpoint of laststep 0.1.0, `batches` into the epoch.

        It reads the epoch again as `_replay` does, but such a checkpoint has no log of the loaders'
        random draws.
        """
        for loader, state in zip(self._stateful, saved["loaders"], strict=False):
            loader.load_state_dict(state)
        for each in filter(None, self._loaders.tracked):
            if self._trainer.current_epoch == 0:
                each.loader._iterator = None  # persistent workers draw a seed only at first
        if (tracked := self._only_tracked) and not tracked.is_stream:
            tracked.resume(None, batches - 1)  # fetching the last one makes the sampler shuffle
            batches = 1
        self.restore_random(saved["at_iter"])
        iter(self._fetcher)
        self.restore_random(saved["at_fetch"])
        self._discard(batches)

    def _discard(self, batches: int) -> None:
        """Reads and drops that many `batches`, without Lightning's data fetcher counting them."""
        fetcher = self._fetcher
        counted = fetcher.fetched
        for _ in range(batches):
            next(fetcher, None)
        fetcher.fetched = counted  # Lightning adds its own count

    def _rebatch(
        self,
        tracked: TrackedLoader,
        saved: Mapping[str, Any],
        batches: int,
        changes: list[str],
        old_world_size: int,
    ) -> int:
        """Resumes an epoch in which the batch size or the number of ranks has changed.

        It divides the samples that no rank has used into new batches, and returns how many batches
        Lightning should count as done.
        """
        trainer, first_batch = self._trainer, saved.get("first_batch", 0)
        if not changes:
            remainder = EpochRemainder(**saved["rest"])
            tracked.resume(saved["pass"], batches - first_batch)
        else:
            (now,) = layout.describe(trainer, [tracked.loader])["loaders"]
            before = self._batching_before(saved, now, changes, old_world_size)
            used = before.samples_used(batches - first_batch)
            remainder = EpochRemainder(
                before.order, used, now["batch size"], now["replicas"], now["drop_last"]
            )
            if "pass" in saved:
                self._generators(False).restore(_with_prefix("/loaders/0", saved["pass"]["held"]))
            left = sum(1 for _ in remainder.step_sizes())
            done = used // (remainder.batch_size * remainder.replicas)
            first_batch = batches = layout.count_at(trainer, tracked.loader, left, done, batches)
        tracked.replace_next_pass(remainder.batches(layout.replica(tracked.loader)))
        iter(self._fetcher)
        self._remainder, self._first_batch = remainder, first_batch
        return batches

    def _batching_before(
        self, saved: Mapping[str, Any], now: Mapping[str, Any], changes: list[str], old_size: int
    ) -> EpochRemainder:
        """Returns the sample order and batch size with which the saved run was reading this epoch.

        Raises `UsageError` if the order is unknown, or if the dataset's length has changed.
        """
        layouts = (
            saved["layout"]["loaders"]
            if "layout" in saved
            else [layout.at_world_size(now, old_size)]
        )
        order: Any = layouts[0].get("order")
        same_samples = len(layouts) == 1 and layouts[0]["samples"] == now["samples"]
        layout.refuse_unless(bool(same_samples and order and now["order"]), changes)
        if saved.get("rest"):
            return EpochRemainder(**saved["rest"])
        order = {**order, "epoch": self._trainer.current_epoch}
        if order["kind"] == "random":
            order["state"] = shuffle_state(saved["pass"]["draws"])
        return EpochRemainder(order, 0, layouts[0]["batch size"], layouts[0]["replicas"], None)


class _EmptyLoader:
    """A stand-in for a loader, which has that loader's length but yields nothing."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _with_prefix(path: str, states: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `states` with `path` put in front of each key."""
    return {path + inner: state for inner, state in states.items()}
