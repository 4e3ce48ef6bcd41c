"""Tracks the Trainer's position in its training data, so that a resume continues the epoch exactly.

A *pass* here is one iteration over the DataLoader. Accelerate wraps the DataLoader, and loads one
batch ahead of the step. That batch was collated before the last step drew its random numbers, so a
resume collates it again with the random generators as they were then.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from laststep._adapters import packages
from laststep._resume_check import findings, recorder
from laststep.torch import _random
from laststep.torch._sources.held_generators import DrawLog, HeldGenerators
from laststep.torch._sources.tracked_loader import TrackedLoader, can_track
from laststep.torch._trainers.dataset_changes import DatasetChanges, pack
from laststep.transformers._data.batches import Fingerprint, create_generators_early
from laststep.transformers._data.position import Batching, Position, same_pass
from laststep.transformers._scalars import ScalarAttributes

_loaders = packages.require("accelerate").data_loader
_END = object()


def track(prepared: Any) -> TrackedLoader | None:
    """Returns a `TrackedLoader` that follows the DataLoader inside Accelerate's wrapper.

    It returns `None` for a kind of loader whose position cannot be followed.
    """
    loader = getattr(prepared, "base_dataloader", prepared)
    if not can_track(loader):
        return None
    create_generators_early(loader)
    return TrackedLoader(loader)


class TrainingData:
    """A proxy for the training DataLoader, which knows its position and can resume from it."""

    def __init__(self, prepared: Any, trainer: Any) -> None:
        self.prepared = prepared
        self._tracked = track(prepared)
        self._loader = loader = self._tracked.loader if self._tracked else prepared
        self._dispatches = type(prepared) is _loaders.DataLoaderDispatcher
        self._reads = not self._dispatches or trainer.args.process_index == 0
        self._is_indexed = self._tracked is not None and not self._tracked.is_stream
        self.batching = _batching(prepared, loader, trainer)
        self.position = Position()
        roots = {name: getattr(loader, name, None) for name in ("collate_fn", "dataset")}
        others = {"eval": trainer.eval_dataset} | ({} if self._tracked else {"loader": prepared})
        self._generators = HeldGenerators(roots | others, with_globals=True)
        self._settings = ScalarAttributes(roots | {"collator": trainer.data_collator})
        self.datasets = DatasetChanges(with_generators=False)
        parts = {"dataset": trainer.train_dataset, "collate_fn": trainer.data_collator}
        self.datasets.follow([types.SimpleNamespace(**parts)])
        self._first_changes: dict[Any, Any] = {}
        """What callbacks had changed in the dataset when this epoch's loading began.

        With persistent DataLoader workers, it is what they had changed when those started.
        """
        self._first_settings: dict[str, Any] | None = None
        """The dataset's and collator's numeric attributes when `_first_changes` was recorded."""
        self._recent: dict[int, dict[str, Any]] = {}
        """The random generator states and scalar attributes of the latest batches, by number."""
        self._next_number = 0
        self._draws: DrawLog | None = None
        self._last_batch = Fingerprint(None)
        self._resume: dict[str, Any] | None = None
        """The saved data that the next `iter()` resumes from, or `None` if it begins an epoch."""
        if self._tracked and not loader.num_workers:
            loader._get_iterator = functools.partial(self._iterate_in_process, loader._get_iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("prepared"), name)

    def __len__(self) -> int:
        return len(self.prepared)

    def __bool__(self) -> bool:
        return True  # a stream has no length to decide by

    def close(self) -> None:
        """Stops tracking the DataLoader."""
        if self._tracked:
            self._tracked.close()

    def describe(self, mid_epoch: bool) -> dict[str, Any] | None:
        """Returns the position in the epoch and the random generators' states, for a checkpoint.

        `resume` takes the result. It is `None` if `skip` was called and no batch has been loaded
        since, as the states are then unknown.
        """
        if self._resume is not None:
            return self._resume.get("saved")  # nothing has been loaded since
        position = self.position if mid_epoch else Position()
        self._generators.search()
        generators = self._generators.capture()
        described: dict[str, Any] = {
            "batching": dataclasses.asdict(self.batching),
            "position": dataclasses.asdict(position),
            "generators": {path: each for path, each in generators.items() if path[0] == "/"},
            "settings": self._settings.capture(),
            "first_settings": self._first_settings if mid_epoch or self._reuses_workers else None,
            "datasets": pack(self.datasets.changes()),
        }
        if self._reuses_workers or (mid_epoch and not self._loads_by_index_in_process):
            described["first_datasets"] = pack(self._first_changes)
        if self._tracked:
            described["loader"] = self._tracked.describe(
                self._batches_to_skip() if mid_epoch else None
            )
        if mid_epoch:
            described["recent"] = dict(self._recent)
            described["draws"] = self._draws.describe() if self._draws else None
            described["last_batch"] = self._last_batch.value()
        return described

    def resume(self, saved: Mapping[str, Any], position: Position, step: int) -> None:
        """Makes the next iteration over the DataLoader go on from `position` in the epoch.

        `saved` is what `describe` returned at `step`.
        """
        before = Batching(**saved["batching"])
        self._generators.restore(saved["generators"])
        self._settings.restore(saved["settings"])
        self.position = position
        self._resume = {"saved": saved, "step": step}
        if same_pass(before, self.batching):
            self._resume |= saved
        elif position != Position() and "loader" in saved:
            self._resume["loader"] = _for_other_batches(saved["loader"], self._is_indexed)
        elif position == Position() and "loader" in saved and "draws" not in saved["loader"]:
            self._resume["loader"] = saved["loader"] | {"reused": False, "seed": None}
        self._prepare_pass()

    def restore_datasets(self, packed: Mapping[Any, Any], step: int) -> None:
        """Restores the attributes that callbacks had set on the dataset and the collator.

        `packed` has their values as saved at `step`. One that could not be pickled is reported as a
        difference.
        """
        for name in self.datasets.restore(packed, unpickle=True):
            findings.note_difference(
                name,
                step,
                "a callback assigned an object that cannot be pickled. Have the callback set a "
                "number, and the dataset choose the object by that",
            )

    def skip(self, batches: int, generators: Mapping[str, Any] | None) -> None:
        """Makes the next iteration over the DataLoader skip its first `batches` batches.

        It serves a checkpoint with no saved loader state, such as one that a plain Trainer wrote.
        `generators` has the global random generators' states at the epoch's start, if known.
        """
        if self._is_indexed:
            self.position = Position(skipped=batches * self.batching.samples_per_batch)
        else:
            self.position = Position(taken=batches)
        self._resume = {"epoch_generators": generators}
        self._prepare_pass()

    def __iter__(self) -> Iterator[Any]:
        resume, self._resume = self._resume, None
        if resume is None:
            self.position, self._recent = Position(), {}
            batches = self._begin_pass({})
        else:
            batches = self._continue_pass(resume)
        for batch in batches:
            self.position = Position(self.position.skipped, self.position.taken + 1)
            self._last_batch = Fingerprint(batch)
            recorder.saw_batch(batch)
            yield batch

    @property
    def _reuses_workers(self) -> bool:
        return bool(getattr(self._loader, "persistent_workers", False))

    @property
    def _loads_by_index_in_process(self) -> bool:
        return self._is_indexed and not self._loader.num_workers

    def _batches_to_skip(self) -> int:
        """Returns how many of the DataLoader's batches a resume skips without loading them."""
        if self._is_indexed:
            # The last batch is loaded again, to check it. The dispatcher needs the pass's first
            # batch too, with which it fills up the last.
            return 0 if self._dispatches else max(self.position.taken - 1, 0)
        return self.position.skipped // self.batching.batch_size if self._reads else 0

    def _prepare_pass(self) -> None:
        """Makes the DataLoader's next iterator skip the samples that are already trained on."""
        if self._tracked is None or self._resume is None:
            return
        self._tracked.resume(self._resume.get("loader"), self._batches_to_skip())
        if self._is_indexed and self.position.skipped:
            sampler, batching = self._loader._index_sampler, self.batching
            each = batching.batch_size if self._dispatches else batching.samples_per_batch
            self._tracked.replace_next_pass(_sampler_after(sampler, self.position.skipped, each))

    def _begin_pass(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        """Starts iterating over the training loader, and returns the iterator.

        It first records the dataset's and collator's attributes, as DataLoader workers will copy
        them. `saved` is the state that is being resumed, or is empty for a new epoch.
        """
        if self._first_settings is None or not self._reuses_workers:
            self._first_settings = self._settings.capture()
            self._first_changes = self.datasets.changes()
        self._next_number = self._batches_to_skip()
        if self._tracked:
            batches: Iterator[Any] = iter(self.prepared)
            return batches
        self._draws = draws = DrawLog(self._generators, saved.get("draws"))
        fetch = functools.partial(next, draws.call(lambda: iter(self.prepared)), _END)
        calls = (self._load(draws.call, fetch) for _ in itertools.count())
        return itertools.takewhile(lambda batch: batch is not _END, calls)

    def _load(self, function: Any, *args: Any) -> Any:
        """Calls `function`, which loads data, with `args`.

        What the dataset changes in itself during the call is not saved as a callback's change.
        """
        with self.datasets.loading():
            return function(*args)

    def _continue_pass(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        """Returns an iterator over the rest of an epoch that is being resumed.

        It puts the datasets and the collator back as they were when the saved run began to iterate,
        and loads again the batches that cannot be skipped: the last one of an indexed dataset, or
        all of a stream. It then restores their state at the save, and reports a difference if the
        last batch has changed.
        """
        settings, changes = self._settings.capture(), self.datasets.changes()
        if "first_datasets" in saved:
            self.datasets.undo()
            self.datasets.restore(saved["first_datasets"], unpickle=True)
        self._recent = dict(saved.get("recent", {}))
        if saved.get("first_settings") is not None:
            self._settings.restore(saved["first_settings"])
        generators = self._generators.capture()
        if earlier := saved.get("epoch_generators"):
            _random.restore(earlier)  # some samplers shuffle with them
        batches = self._begin_pass(saved)
        again = self.position.taken - (self._batches_to_skip() if self._is_indexed else 0)
        if not again:
            batches = self._restore_after_first(batches, settings, generators if earlier else {})
            if "first_datasets" in saved:
                self._set_datasets(changes)
            return batches
        for batch in itertools.islice(batches, again):
            self._last_batch = Fingerprint(batch)
        self._set_datasets(changes)
        self._settings.restore(saved.get("settings", settings))
        if earlier or "step" in saved:
            self._generators.restore(generators)
        if saved.get("last_batch") not in (None, self._last_batch.value()):
            findings.note_difference(
                "train_dataset",
                saved["step"],
                "this step's last batch came out differently when it was loaded again. The data "
                "has changed, or the dataset or collator draws from a generator that has no seed",
            )
        return batches

    def _set_datasets(self, changes: Mapping[Any, Any]) -> None:
        self.datasets.undo()
        self.datasets.assign(changes)

    def _restore_after_first(
        self, batches: Iterator[Any], settings: dict[str, Any], generators: dict[str, Any]
    ) -> Iterator[Any]:
        """Loads one batch from the iterator `batches`, and then restores the random `generators`.

        Loading it starts the sampler and the DataLoader workers, which need the earlier state. With
        persistent workers it also restores `settings`, the dataset's and collator's numeric
        attributes. The iterator that it returns still begins with that batch.
        """
        # Accelerate starts the sampler and the DataLoader workers only when it is asked for a
        # batch.
        first = list(itertools.islice(batches, 1))
        if self._reuses_workers:
            self._settings.restore(settings)
        self._generators.restore(generators)
        return itertools.chain(first, batches)

    def _iterate_in_process(self, make_iterator: Any) -> Iterator[Any]:
        """Iterates over a DataLoader with no workers, recording the random state at each batch.

        `make_iterator` is the DataLoader's original `_get_iterator`. `_before_loading` does the
        recording.
        """
        batches = self._load(make_iterator)

        def each() -> Iterator[Any]:
            while True:
                self._before_loading()
                if (batch := self._load(next, batches, _END)) is _END:
                    return
                yield batch

        return each()

    def _before_loading(self) -> None:
        """Records the random generators and the dataset's scalar attributes before a batch loads.

        If a resume is loading that batch again, it restores what was recorded for it instead.
        """
        number, self._next_number = self._next_number, self._next_number + 1
        if number == 1:
            self._generators.search()  # some are made for the first batch
        if number in self._recent:
            self._generators.restore(self._recent[number]["generators"])
            self.datasets.set_scalars(self._recent[number]["scalars"])
            self._settings.restore(self._recent[number]["settings"])
        elif number > max(self._recent, default=-1):
            # A stream's draws are in the log of the `TrackedLoader`.
            generators = self._generators.capture() if self._is_indexed else {}
            self._recent[number] = {"generators": generators, "settings": self._settings.capture()}
            self._recent[number]["scalars"] = self.datasets.scalars()
            # The last batch that was taken and the one ahead of it, and the attempt past the end.
            expired = number - 2 * (self.batching.shares if self._dispatches else 1) - 1
            if expired > 0:
                self._recent.pop(expired, None)


def _batching(prepared: Any, loader: Any, trainer: Any) -> Batching:
    """Returns the batch size, sample order and other settings that decide each rank's batches.

    `prepared` is the loader from `accelerator.prepare`, and `loader` is the DataLoader inside it.
    """
    args = trainer.args
    dataset = getattr(loader, "dataset", None)
    is_stream = isinstance(dataset, IterableDataset)
    shard: Any = getattr(loader, "batch_sampler", None)
    batches = shard.batch_sampler if type(shard) is _loaders.BatchSamplerShard else shard
    sampler = getattr(batches, "sampler", None)
    order = {"data_seed": args.data_seed}
    if hasattr(trainer.train_dataset, "__len__"):
        order["the length of train_dataset"] = len(trainer.train_dataset)
    if not is_stream:
        order["the sampler"] = type(batches if sampler is None else sampler).__name__
        # group_by_length sorts within groups of this size.
        order["the sampler's batch size"] = getattr(sampler, "batch_size", None)
    shares = 1 if getattr(shard, "split_batches", False) else args.world_size
    if type(prepared) is _loaders.DataLoaderDispatcher:
        shares = 1 if prepared.split_batches else args.world_size
    if not can_track(loader):
        kind = "fixed"
    elif is_stream:
        kind = "stream" if type(prepared) is _loaders.DataLoaderDispatcher else "fixed"
    else:
        splits_itself = hasattr(sampler, "num_replicas") or (prepared is loader and shares > 1)
        kind = "indexed" if type(batches) is BatchSampler and not splits_itself else "fixed"
    return Batching(
        order,
        kind,
        batch_size=getattr(batches, "batch_size", None) or trainer._train_batch_size,
        shares=shares,
        workers=getattr(loader, "num_workers", 0),
        accumulation=args.gradient_accumulation_steps,
    )


def _for_other_batches(saved: Mapping[str, Any], is_indexed: bool) -> dict[str, Any]:
    """Adapts a DataLoader's saved state for a resume with another batch size or number of ranks.

    `saved` is from `TrackedLoader.describe`. For a map-style dataset (`is_indexed`), the result
    keeps the random state that shuffled the epoch, and drops the DataLoader workers' states.
    """
    if not is_indexed or "draws" not in saved:
        return dict(saved)
    # The sampler shuffles in one of its first three calls, depending on the loader's workers.
    shuffle: dict[str, Any] = {}
    for _, entry in sorted(saved["draws"]["entries"].items(), reverse=True):
        shuffle |= entry
    fresh: dict[str, Any] = {"seed": None, "reused": False, "first_states": [], "states": None}
    return {**saved, **fresh, "draws": {"calls": 3, "entries": {0: shuffle}}}


def _sampler_after(batches: Any, samples: int, samples_per_batch: int) -> Any:
    """Returns a batch sampler like `batches` that skips the epoch's first `samples` samples.

    `samples` and `samples_per_batch` both count the samples of all ranks together.
    """
    shard = type(batches) is _loaders.BatchSamplerShard
    whole, rest = divmod(samples, samples_per_batch)
    if not rest:
        return _Skipped(batches, whole)
    regrouped = copy.copy(batches)
    if shard:
        regrouped.batch_sampler = copy.copy(batches.batch_sampler)
    inner = regrouped.batch_sampler if shard else regrouped
    inner.sampler = _Skipped(inner.sampler, samples)
    return regrouped


@dataclasses.dataclass(frozen=True)
class _Skipped:
    """An iterable that yields `items` without the first `count` of them."""

    items: Any
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.items, self.count, None)
