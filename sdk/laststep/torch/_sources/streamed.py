"""Reads batches from a streaming dataset.

Each DataLoader worker reads one *lane*: its copy of the dataset, which splits itself between
workers as for any DataLoader. If all ranks have the same stream, each reads all of it and keeps its
own part of each step's samples. Positions then mean the same at any world size. If the stream is
split by rank, each rank uses all of its own.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import sys
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.errors import UsageError
from laststep.torch._introspection import script
from laststep.torch._parallel.mesh import DataParallel
from laststep.torch._sources import dataset_state
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.lanes import CHECKED_SAMPLES, Lane, LaneReader
from laststep.torch._sources.settings import ONE_FORKED_WORKER, LoaderSettings, ReadMode
from laststep.torch._sources.stream_cursor import Cursor, InProcessPass
from laststep.torch._sources.stream_ranks import StreamRanks
from laststep.torch._sources.stream_split import StreamSplit

_log = logging.getLogger("laststep")
_PROBE_BATCH, _PROBE_BATCHES = 16, 16

Batches = Generator[tuple[Any, Cursor], None, None]


class StreamedSource:
    """Yields a Loader's batches from an `IterableDataset`, each with a `Cursor` to resume from."""

    def __init__(self, settings: LoaderSettings, presharded: bool, ranks: DataParallel) -> None:
        self._settings, self._ranks = settings, ranks
        self._name = type(settings.dataset).__name__
        self._others = StreamRanks(script.site(script.stack()))
        self._split = StreamSplit(settings, presharded, ranks, self._others)
        self._joined = False
        self._loaded = False
        """Whether a saved position has been loaded."""
        self._is_repeatable = False
        """Whether two trial reads of the stream have given the same samples."""
        self._workers: int = settings.options.get("num_workers", 0)
        self._holds_iterators = not self._workers and bool(
            dataset_state.open_iterators(settings.dataset)
        )
        """Whether the dataset holds an iterator or a file that reading in this process uses up."""
        self.first = Cursor((Lane(),) * max(1, self._workers))
        self._token: object = None
        """The `Cursor.token` of the position at which this process's dataset stands, if any."""
        self._counters: set[dataset_state.Path] = set()
        """The paths of the dataset's attributes that reading has been seen to change."""
        self._opened: InProcessPass | None = None
        """The latest iteration that has read the dataset in this process."""
        self._started: tuple[Cursor, Iterator[Any]] | None = None
        """The cursor that `seek` has loaded, with the iterator that it has moved there."""
        # Only to have DataLoader check its keywords now.
        settings.data_loader(settings.dataset, persistent_workers=False)

    def after_join(self) -> None:
        """Raises `UsageError` for a stream that is shuffled without a seed."""
        self._joined = True
        if dataset_state.shuffles_without_a_seed(self._settings.dataset):
            raise UsageError(
                "the stream is shuffled without a seed, so a resume would read it in another "
                "order: give shuffle() a seed, the same on every rank"
            )

    def loop_starts(self) -> None:
        """Does nothing, since the script's set-up code cannot disturb a loaded position."""

    def batch_count(self) -> int:
        """Returns the number of batches in a whole epoch, if the dataset has a length."""
        if not hasattr(self._settings.dataset, "__len__"):
            raise TypeError(
                "this streaming dataset has no length, so its Loader has none: give the dataset "
                "a __len__ method"
            )
        if self._opened is None and self._others.epoch is None and not self._loaded:
            self._compare(0, self.first, ReadMode(), is_training_loop=False)
        full = self._settings.full_step(self._split.share()[1])
        size = len(self._settings.dataset)
        return size // full if self._settings.drop_last else -(-size // full)

    def next_epoch(self, epoch: int, cursor: Cursor, ran_out: bool) -> Cursor:
        """Returns the cursor at the start of the next epoch."""
        lanes = tuple(lane.next_epoch(ran_out) for lane in cursor.lanes)
        is_live = cursor.token is self._token
        kept = self._kept_now() if is_live else cursor.kept_at_end or cursor.kept
        return Cursor(lanes, kept=kept, token=cursor.token)

    def _kept_now(self) -> dict[str, Any]:
        """Returns the present state of the dataset's random number generators and counters."""
        if self._opened:
            self._counters |= self._opened.changed_values()
        return dataset_state.capture(self._settings.dataset, self._counters)

    def at_end(self, cursor: Cursor) -> bool:
        """Returns whether the epoch is known to have no more batches."""
        return all(lane.ended for lane in cursor.lanes) and not self._split.by_rank

    def describe(self, cursor: Cursor) -> dict[str, Any]:
        """Returns a cursor as a checkpoint stores it."""
        return {
            "lanes": [lane.describe() for lane in cursor.lanes],
            "turn": cursor.turn,
            "shards": self._split.shards(),
            "ranks": self._ranks.rank_and_size()[1] if cursor.batches else None,
            "compared": self._split.compared,
            "padded": cursor.padded,
            "kept": cursor.kept,
            "kept_at_end": cursor.kept_at_end,
        }

    def seek(self, position: Mapping[str, Any]) -> Cursor:
        """Moves the streaming dataset to a checkpoint's `position`, and returns its `Cursor`.

        Raises `ValueError` if the position does not fit the present `num_workers` or number of
        ranks.
        """
        if "lanes" not in position:
            raise ValueError(
                "the saved position is that of another kind of dataset or loader: go back to the "
                "dataset that was saved, or start a new run under another checkpoint.path"
            )
        lanes, epoch = tuple(map(Lane.of, position["lanes"])), position["epoch"]
        kept = position.get("kept"), position.get("kept_at_end")
        cursor = Cursor(lanes, position["turn"], position.get("padded", 0), *kept)
        self._started, self._token, self._loaded = None, None, True
        self._counters |= {tuple(path) for path, _ in (kept[1] or kept[0] or {}).get("values", ())}
        if self._opened:
            self._opened.undo()
            self._opened = None
        if position.get("compared"):
            self._split.restore(position["shards"])
        elif position.get("ranks") == 1 < self._ranks.rank_and_size()[1]:
            self._compare(0, self.first, ReadMode(), is_training_loop=True)
        fits = (len(lanes), position["shards"]) == (len(self.first.lanes), self._split.shards())
        if not fits:
            self._require_movable(cursor, position["shards"])
            return Cursor(self.first.lanes)
        if cursor.batches:
            # Now, while the job is known to be restoring, and not within a step that is timed.
            self._started = cursor, self._open(epoch, cursor, ReadMode())[1]
        return cursor

    def _require_movable(self, cursor: Cursor, shards: int | None) -> None:
        """Raises `ValueError` unless the saved position `cursor` can safely be discarded.

        It has to be discarded when `num_workers` has changed, or the number of ranks that the
        dataset is split between, which was `shards`. That is safe only between epochs, and only for
        a dataset that carries no state from one epoch to the next.
        """
        has_state = any(lane.before for lane in cursor.lanes)
        # A Hugging Face stream starts each epoch from set_epoch() alone.
        if not cursor.batches and (
            not has_state or dataset_state.is_hugging_face(self._settings.dataset)
        ):
            return
        when = "in the middle of an epoch" if cursor.batches else "from its saved state"
        if len(cursor.lanes) != len(self.first.lanes):
            raise ValueError(
                f"a stream cannot go on {when} with another num_workers: "
                f"it was read by {len(cursor.lanes)}, and is by {len(self.first.lanes)} now. "
                "Go back to the earlier num_workers"
            )
        raise ValueError(
            f"a stream that is split by rank can go on {when} only with the same number of ranks "
            f"(it had {shards or 1} parts, and has {self._split.shards() or 1} now). Go back to "
            "that number; a stream that is the same on all ranks can change it"
        )

    def read(self, epoch: int, cursor: Cursor, mode: ReadMode) -> Batches:
        """Yields the rest of an epoch, each batch with the cursor after it.

        If the stream is split by rank and ends early on this rank, its first batches are repeated
        until it has ended on all ranks.
        """
        if not (cursor.batches or mode.aside):
            self._check_start(epoch, cursor, mode)
        place, own = self._ranks.rank_and_size(), self._own_batches(epoch, cursor, mode)
        ends_together = (
            self._split.by_rank and self._split.compared and place[1] > 1 and StreamRanks.exist()
        )
        first_checksum, is_exiting = None, sys.is_finalizing
        try:
            for batch, cursor in own:
                if cursor.batches == 1:
                    first_checksum = cursor.lanes[cursor.turn - 1].digests[-1][1]
                if mode.feeds_steps() and StreamRanks.exist():
                    if first_checksum is not None and (self._split.compared or place[1] == 1):
                        shard = place[0] if self._split.by_rank else None
                        self._others.require_same_start(epoch, shard, first_checksum)
                    first_checksum = None
                    if ends_together:
                        self._others.report(epoch, place, cursor.batches, ended=False)
                yield batch, cursor
                self._split.finish_comparison()
        finally:
            own.close()
            if ends_together and not is_exiting() and mode.feeds_steps():
                self._others.report(epoch, place, cursor.batches, ended=True)
        self._split.epoch_ended()
        if ends_together and mode.feeds_steps():
            yield from self._padding(epoch, cursor, mode)

    def _padding(self, epoch: int, cursor: Cursor, mode: ReadMode) -> Batches:
        """Yields this rank's first batches again, while another rank's stream still has batches.

        All ranks thereby take the same number of steps, although this rank's stream has ended.
        """
        size = self._ranks.rank_and_size()[1]
        start = Cursor(tuple(Lane(before=lane.before) for lane in cursor.lanes), kept=cursor.kept)
        mode = replace(mode, aside=True)
        passes = (self._own_batches(epoch, start, mode) for _ in itertools.count())
        again = itertools.islice(itertools.chain.from_iterable(passes), cursor.padded, None)
        while self._others.any_has_more(epoch, size, cursor.batches + cursor.padded):
            if not cursor.padded:
                _log.warning(
                    "%s has ended after %d batches on this rank, but not on all ranks. Its first "
                    "batches are repeated until the epoch ends everywhere.",
                    self._name,
                    cursor.batches,
                )
            cursor = replace(cursor, padded=cursor.padded + 1)
            yield next(again)[0], cursor

    def _own_batches(self, epoch: int, cursor: Cursor, mode: ReadMode) -> Batches:
        """Yields the batches of this rank's stream from the position `cursor` to the stream's end.

        Each comes with the position after it. Unlike `read`, it does not pad a stream that is
        shorter than another rank's.
        """
        is_exiting = sys.is_finalizing  # by then this module's names may be gone
        # After a cut at its very last batch, a stream may need one more pass to notice its end.
        for _ in range(2 if epoch and not cursor.batches else 1):
            cursor, messages = self._open(epoch, cursor, mode)
            opened = None if self._reads_in_workers(mode) else self._opened
            try:
                for index, lane, batch in filter(None, messages):
                    lanes = list(cursor.lanes)
                    lanes[index] = lane.following(lanes[index])
                    cursor = replace(cursor, lanes=tuple(lanes), turn=index + 1, token=object())
                    if opened:
                        self._token = cursor.token
                        opened.check_first_batch(cursor)
                        if lane.ended:
                            cursor = replace(cursor, kept_at_end=self._kept_now())
                    yield batch, cursor
            finally:
                del messages
                if opened and not is_exiting():
                    opened.close()
            if cursor.batches:
                return
            cursor = Cursor(self.first.lanes, token=self._token)
        raise ValueError(
            f"{self._name} gave no batch in epoch {epoch}: "
            "each iter() of a streaming dataset that has run out must start it again"
        )

    def _reads_in_workers(self, mode: ReadMode) -> bool:
        """Returns whether DataLoader workers will read the dataset, and not the training process.

        Even with `num_workers=0`, one is forked for a prefetching thread, and for an iterator that
        must not disturb another.
        """
        return bool(self._workers or mode.aside or mode.threaded)

    def _open(self, epoch: int, cursor: Cursor, mode: ReadMode) -> tuple[Cursor, Iterator[Any]]:
        """Starts a PyTorch DataLoader over the stream, and waits until it is at position `cursor`.

        It returns the cursor, with the dataset's random states and counters filled in, and the
        DataLoader's iterator. If this process's dataset is already at that position (it is *live*),
        reading simply goes on. If an earlier `iter()` has read from there, its changes are undone
        first. An iterator that must not change the dataset reads a copy in a forked process.
        """
        dataset, opened, in_workers = (
            self._settings.dataset,
            self._opened,
            self._reads_in_workers(mode),
        )
        if self._started and self._started[0] is cursor and (self._workers or not in_workers):
            started, self._started = self._started, None
            return started
        if not mode.aside:
            self._started, self._token = None, None if in_workers else self._token
        again = opened if opened and opened.cursor is cursor else None
        is_live = not in_workers and (again.was_live if again else cursor.token is self._token)
        if again and not in_workers:
            again.undo()
        if not mode.aside:
            self._settings.set_epoch(epoch)
        kept = None if is_live else cursor.kept
        lanes = self._lanes(epoch, Cursor(self.first.lanes) if is_live else cursor, kept)
        options: dict[str, Any] = {"persistent_workers": False}  # they learn their positions once
        if in_workers and not self._workers:
            options |= ONE_FORKED_WORKER
            lanes.undo = opened.undo if opened else _nothing
        elif not in_workers:
            self._opened = InProcessPass(
                dataset, cursor, is_live, again if self._holds_iterators else None
            )
            is_in_position = cursor.batches and not cursor.lanes[0].ended
            self._token = cursor.token if is_in_position else object()
        elif mode.aside:
            lanes.undo = _nothing  # it makes the worker set the epoch in its own copy
        if kept is None:
            cursor = replace(cursor, kept=dataset_state.capture(dataset, self._counters))
        messages: Iterator[Any] = iter(self._settings.data_loader(lanes, **options))
        self._report([next(messages) for _ in cursor.lanes], cursor)
        return cursor, messages

    def _lanes(self, epoch: int, cursor: Cursor, kept: Mapping[str, Any] | None) -> LaneReader:
        rank, by_rank = (
            self._ranks.rank_and_size()[0],
            self._split.presharded and self._split.by_rank,
        )
        return LaneReader(
            self._settings,
            rank,
            self._split.share(),
            by_rank,
            epoch,
            cursor.lanes,
            cursor.turn,
            kept,
        )

    def _report(self, workers: list[Any], cursor: Cursor) -> None:
        """Warns if a resume reread much of a stream, and reports a difference if its data changed.

        `workers` has the `Ready` message of each DataLoader worker, which says how many samples it
        had to read again and whether they matched their saved checksums.
        """
        replayed = sum(each.replayed for each in workers)
        if replayed > 4 * CHECKED_SAMPLES * len(workers):
            _log.warning(
                "Restored the position in %s by reading %d samples again. A state_dict() and "
                "load_state_dict() that hold any shuffle buffer or shuffled order avoid that.",
                self._name,
                replayed,
            )
        if not all(each.repeats for each in workers):
            findings.note_difference(
                "Loader",
                current_job.step() or 0,
                f"{self._name} gives other samples before the saved position than it did then, so "
                "this epoch may miss some and repeat others. Its data or its seed has changed",
            )

    def _check_start(self, epoch: int, cursor: Cursor, mode: ReadMode) -> None:
        """Checks a streaming dataset at an epoch's start, unless the checks have already been made.

        Raises `UsageError` if two trial reads give different samples. The ranks then compare their
        first samples, to learn whether the dataset is split between them.
        """
        if self._joined and not (self._is_repeatable or self._loaded):
            first, second = (self._probe(epoch, cursor, mode, 1) for _ in range(2))
            if first != second:
                raise UsageError(
                    f"{self._name} gives other samples each time that it is read, so a resume "
                    "could not find its position. Seed it, or have it draw from the global "
                    "generators of torch, NumPy or random, which the Loader seeds"
                )
            self._is_repeatable = True
        self._compare(epoch, cursor, mode, mode.is_training_loop and not self._loaded)

    def _compare(self, epoch: int, cursor: Cursor, mode: ReadMode, is_training_loop: bool) -> None:
        """Has the ranks compare their first samples, to learn whether the stream is split by rank.

        Nothing is done if that is already known.
        """
        read = functools.partial(self._probe, epoch, cursor, mode, _PROBE_BATCHES)
        self._split.compare(epoch, read, is_training_loop)

    def _probe(self, epoch: int, cursor: Cursor, mode: ReadMode, batches: int) -> list[int]:
        """Returns a checksum of each sample in a trial read of `batches` batches from `cursor` on.

        The dataset is left as it was, so that training still gets those samples.
        """
        dataset = self._settings.dataset
        settings = replace(
            self._settings,
            batch_size=_PROBE_BATCH,
            collate=_digests,
            drop_last=False,
            global_batch_size=None,
        )
        lanes = LaneReader(
            settings,
            self._ranks.rank_and_size()[0],
            (0, 1),
            self._split.presharded,
            epoch,
            cursor.lanes,
            0,
            cursor.kept,
        )
        options: dict[str, Any] = {"persistent_workers": False, "pin_memory": False}
        with contextlib.ExitStack() as cleanup:
            if self._opened and self._opened.cursor is cursor:
                self._opened.undo()
            settings.set_epoch(epoch)
            cleanup.enter_context(dataset_state.file_offsets_kept(dataset))
            if not self._workers and (self._holds_iterators or mode.threaded):
                options |= ONE_FORKED_WORKER
            elif not self._workers:
                cleanup.enter_context(dataset_state.undone(dataset))
            messages = (
                each
                for each in settings.data_loader(lanes, **options)
                if isinstance(each, tuple | list)
            )
            cleanup.callback(messages.close)
            return [one for each in itertools.islice(messages, batches) for one in each[2]]


def _digests(samples: list[Any]) -> list[int]:
    return [sample_checksum(each) for each in samples]


def _nothing() -> None:
    pass
