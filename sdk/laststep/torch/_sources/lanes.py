"""Reads one DataLoader worker's copy of a streaming dataset, which is called a *lane*.

Every batch arrives with its lane's position just after it, so what was only prefetched never
counts. A dataset's own state is not trusted to be complete, since it may leave out a shuffle
buffer. A resume loads a state from a little earlier, called an *anchor*, reads on to the position,
and compares the samples with saved checksums. If they differ, it reads the lane again from the
start of the epoch.

A dataset's state may outlast an epoch, as a count of passes does. Its state after the end will not
do to restore that: loaded, it means "nothing is left" to some datasets and "start again" to others.
So a lane keeps the last state from before the end, and a new copy reads from there to the end.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from laststep.torch._random import derive, seeded
from laststep.torch._sources import dataset_state
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.dataset_state import Snapshot, has_state, is_hugging_face
from laststep.torch._sources.settings import LoaderSettings, set_worker_seed

CHECKED_SAMPLES = 32
"""A resume reads at least this many samples from a saved state before it trusts that state."""

Saved = tuple[Any, Any, tuple[int, int, int]]
"""The states of a dataset and its iterator, and the epoch, position and size of the next read."""


@dataclass(frozen=True)
class Lane:
    """How far one DataLoader worker has read its copy of a streaming dataset in this epoch.

    The field names are stored in checkpoints, so they must not change. It is sent along with each
    batch, and is a class because `pin_memory` would rebuild a dict or a tuple.
    """

    reads: tuple[tuple[int, int], ...] = ()
    """The reads so far, as runs of (samples per read, count).

    A resume reads in the same sizes, so that each read gets the same seed as before.
    """
    ended: bool = False
    digests: tuple[tuple[int, int], ...] = ()
    """The sample count after each of the latest reads, with a checksum of that read."""
    latest: Saved | None = None
    """The dataset's state after the latest read."""
    prior: Saved | None = None
    """The dataset's state before the latest read."""
    anchors: tuple[Saved, ...] = ()
    """Up to two older states of the dataset. A resume reads on from the older of them."""
    before: Saved | None = None
    """The dataset's last state in the previous epoch, from which a resume finishes that epoch."""

    @property
    def samples(self) -> int:
        """The number of samples that this DataLoader worker has read in the epoch."""
        return sum(size * times for size, times in self.reads)

    def after(self, size: int, checksum: int) -> Lane:
        """Returns this DataLoader worker's position once it has read one more batch.

        `size` is the number of samples that were read for the batch, and `checksum` identifies
        them.
        """
        *earlier, (last, times) = self.reads or [(size, 0)]
        runs = [(size, times + 1)] if last == size else [(last, times), (size, 1)]
        digests = (*self.digests, (self.samples + size, checksum))[-CHECKED_SAMPLES:]
        return replace(self, reads=(*earlier, *runs), digests=digests)

    def following(self, old: Lane) -> Lane:
        """Returns this position, completed with the older dataset states that a resume starts from.

        A DataLoader worker does not send those states with each batch, so they are carried over
        from `old`, that worker's previous position. Every so often the latest state joins them.
        """
        anchors = old.anchors
        if self.latest and not self.ended:
            since = self.samples - (anchors[-1][2][1] if anchors else 0)
            anchors = (*anchors[-1:], self.latest) if since >= CHECKED_SAMPLES else anchors
        return replace(self, anchors=anchors, before=old.before)

    def next_epoch(self, ran_out: bool) -> Lane:
        """Returns this DataLoader worker's position at the start of the next epoch.

        `ran_out` says whether this epoch was read to its end, as opposed to being left early.
        """
        state = self.latest if ran_out or self.ended else self.prior
        return Lane(before=(state or self.latest) if self.reads else self.before)

    def describe(self) -> dict[str, Any]:
        """Returns this DataLoader worker's position as plain data for a checkpoint."""
        return dict(vars(self))

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Lane:
        """Returns a DataLoader worker's position from what `describe` put in a checkpoint."""
        if "latest" in saved:
            return cls(**saved)
        # The first release kept one state, and no digests.
        state = (saved["dataset"], saved["iterator"], saved["next_read"])
        latest = None if state[0] is None and state[1] is None else state
        if not saved["reads"]:
            return cls(before=latest)
        return cls(
            saved["reads"], saved["ended"], (), latest, None, (latest,) * 2 if latest else ()
        )


@dataclass(frozen=True)
class Ready:
    """A DataLoader worker's first message, which says that its stream is at the wanted position."""

    replayed: int
    """How many samples the DataLoader worker has read again from the start of the epoch."""
    repeats: bool
    """Whether the samples before the position were those of the checkpoint."""


@dataclass
class LaneReader(IterableDataset[Any]):
    """Wraps a streaming dataset for the DataLoader inside a Loader, to start it at saved positions.

    In each DataLoader worker it yields `Ready`, and then tuples of that worker's index, its
    position and a batch. A worker first yields `None` if a later worker is to give the first batch.
    """

    settings: LoaderSettings
    rank: int
    share: tuple[int, int]
    """Which part of each read this rank keeps, and the number of parts."""
    seeds_by_rank: bool
    epoch: int
    lanes: tuple[Lane, ...]
    turn: int
    """The index of the DataLoader worker that is to give the first batch."""
    kept: Mapping[str, Any] | None = None
    """The dataset's random states and counters at the epoch's start, if they must be restored."""
    undo: Callable[[], None] | None = None
    """A function that reverts, in a forked process, what another iterator did to the dataset."""

    @property
    def base_seed(self) -> int:
        """The seed of DataLoader worker 0 in this epoch."""
        return self.settings.base_seed(self.epoch, self._shard)

    @property
    def _shard(self) -> int | None:
        """The rank from which this reader's seeds are derived, or `None` if ranks seed alike."""
        # Ranks that share a stream must draw alike, or a stream that shuffles would differ.
        return self.rank if self.seeds_by_rank else None

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        index = info.id if info else 0
        lane = self.lanes[index]
        if self.undo:
            self.undo()
            self._set_epoch(index)
        samples, ready = (iter(()), Ready(0, True)) if lane.ended else self._open(index, lane)
        yield ready
        if index < self.turn:
            # DataLoader always starts with worker 0, and this one has had its turn.
            yield None
        lane = replace(lane, anchors=(), before=None)
        size = self.settings.full_step(self.share[1])
        while not lane.ended:
            with seeded(self._seed(index, lane.samples)):
                step = list(itertools.islice(samples, size if lane.reads else 1))
                prior = lane.latest
                if step and not lane.reads:
                    # In case the lane ends, or is left, within its first batch.
                    lane = replace(lane, latest=self._state(samples, 0, size))
                    prior = lane.latest and (*lane.latest[:2], (self.epoch, 0, size - 1))
                    step += itertools.islice(samples, size - 1)
            if not step or (len(step) < size and self.settings.drop_last):
                return
            # Before collating, which may change the samples.
            seed, lane = self._seed(index, lane.samples), lane.after(len(step), _checksum(step))
            with seeded(derive(seed, self.rank)):
                batch = self.settings.batch(self.settings.part(step, *self.share))
            if len(step) < size:
                lane = replace(lane, ended=True)
            else:
                lane = replace(lane, prior=prior, latest=self._state(samples, lane.samples, size))
            yield index, lane, batch

    def _state(self, samples: Iterator[Any], position: int, size: int) -> Saved | None:
        """Returns the `state_dict`s of the dataset and of its iterator `samples`, for a resume.

        With them go the epoch, the count of samples read (`position`) and the `size` of the next
        read. The result is `None` if neither object has a `state_dict`.
        """
        dataset = self.settings.dataset
        states = [_state_of(dataset), None if samples is dataset else _state_of(samples)]
        if all(each is None for each in states):
            return None
        return states[0], states[1], (self.epoch, position, size)

    def _open(self, index: int, lane: Lane) -> tuple[Iterator[Any], Ready]:
        """Returns a dataset iterator that is at the saved position `lane`, and a `Ready` message.

        `index` is the DataLoader worker's id. The quick way is to load a recent `state_dict` of the
        dataset and read on from there. Failing that, the epoch is read again from its start, after
        the end of the previous epoch has been replayed from that epoch's last `state_dict`.
        """
        dataset = self.settings.dataset
        # Without digests nothing would show that a shuffle buffer is missing from the state.
        if len(lane.anchors) == 2 and (lane.digests or not is_hugging_face(dataset)):
            snapshot = Snapshot(dataset)
            self._restore_kept()
            if (samples := self._from_anchor(index, lane)) is not None:
                return samples, Ready(0, True)
            snapshot.undo()()
        # A Hugging Face stream starts each epoch from set_epoch() alone.
        if lane.before and not is_hugging_face(dataset):
            epoch, position, size = lane.before[2]
            earlier = replace(self, epoch=epoch)
            earlier._set_epoch(index)
            earlier._read(earlier._load(index, lane.before), index, position, size)
            self._set_epoch(index)
        self._restore_kept()
        samples = self._load(index, None)
        position, repeats = self._read_up_to(samples, index, lane, 0)
        if position != lane.samples:
            raise ValueError(
                f"the stream ended after {position} samples, but the checkpoint is at sample "
                f"{lane.samples}: restore the data, or start a new run under another "
                "checkpoint.path"
            )
        return samples, Ready(position, repeats)

    def _from_anchor(self, index: int, lane: Lane) -> Iterator[Any] | None:
        """Loads a recent `state_dict` into the dataset, and reads on to the saved position `lane`.

        It returns the iterator at that position. The result is `None` if the state cannot be
        loaded, or if the samples on the way do not match their saved checksums.
        """
        anchor = lane.anchors[0]
        try:
            samples = self._load(index, anchor)
            position, matched = self._read_up_to(samples, index, lane, anchor[2][1])
        except Exception:
            # A shuffled Hugging Face stream cannot load its own state in a worker. An error that
            # has another cause comes again when the lane is read from its start.
            return None
        return samples if matched and position == lane.samples else None

    def _restore_kept(self) -> None:
        """Resets the dataset's random states and counting attributes to the start of the epoch.

        An example of such an attribute is a count of the epochs that the dataset has served.
        """
        if self.kept:
            dataset_state.restore(self.settings.dataset, self.kept)

    def _read_up_to(
        self, samples: Iterator[Any], index: int, lane: Lane, position: int
    ) -> tuple[int, bool]:
        """Fast-forwards the iterator `samples` from sample `position` to the saved position `lane`.

        `index` is the DataLoader worker's id. It returns the sample count that it has reached, and
        whether the skipped samples match their saved checksums.
        """
        digests, matched, start = dict(lane.digests), True, 0
        for size, times in lane.reads:
            start, todo = start + size * times, range(start, start + size * times, size)
            for _ in todo[max(0, position - todo.start) // size :]:
                step = self._read(samples, index, position, size)
                position += len(step)
                if len(step) < size:
                    return position, False
                matched = matched and (
                    position not in digests or digests[position] == _checksum(step)
                )
        return position, matched

    def _set_epoch(self, index: int) -> None:
        """Gives the dataset its epoch, and the DataLoader worker its seed for that epoch."""
        self.settings.set_epoch(self.epoch)
        set_worker_seed(self.base_seed + index)

    def _load(self, index: int, saved: Saved | None) -> Iterator[Any]:
        """Loads any `saved` state into the dataset, and returns a new iterator over the dataset.

        `index` is the DataLoader worker's id, from which the seed for this call is derived.
        """
        dataset, iterator, _ = saved or (None, None, None)
        with seeded(self._seed(index, "open")):
            if dataset is not None:
                self.settings.dataset.load_state_dict(copy.deepcopy(dataset))
            samples: Any = iter(self.settings.dataset)
            if iterator is not None:
                samples.load_state_dict(copy.deepcopy(iterator))
        return samples  # type: ignore[no-any-return]

    def _read(self, samples: Iterator[Any], index: int, position: int, size: int) -> list[Any]:
        """Returns up to `size` samples from the iterator `samples`, with repeatable random numbers.

        The global generators are seeded from the DataLoader worker's id, `index`, and from the
        count of samples that it has read so far, `position`.
        """
        with seeded(self._seed(index, position)):
            return list(itertools.islice(samples, size))

    def _seed(self, index: int, position: int | str) -> int:
        return derive(self.settings.seed, self.epoch, self._shard, index, position)


def _checksum(step: list[Any]) -> int:
    """Returns a checksum of the first and the last of the samples that were read for one step."""
    return sample_checksum(step[0], sample_checksum(step[-1]) if len(step) > 1 else 0)


def _state_of(source: Any) -> Any:
    return copy.deepcopy(source.state_dict()) if has_state(source) else None
