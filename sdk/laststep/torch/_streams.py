"""Batches from a streaming dataset.

Each loader worker reads one lane: its copy of the dataset, which splits itself between workers as
for any DataLoader. Every batch arrives with its lane's position just after it, so what was only
prefetched never counts. Unless the dataset is presharded, all ranks read the same lanes and keep
their own part of each step's samples; positions then mean the same at any world size.

A dataset's state may outlast an epoch, as a count of passes does. Its state after the end will not
do to restore that: loaded, it means "nothing is left" to some datasets and "start again" to others.
So a lane keeps the last state from before the end, and a new copy reads from there to the end.
"""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from laststep.torch._batches import Settings, set_worker_seed
from laststep.torch._mesh import DataParallel
from laststep.torch._random import derive, seeded

_log = logging.getLogger("laststep")


@dataclass(frozen=True)
class _Lane:
    """Not a dict or a tuple, so that pin_memory leaves it alone."""

    reads: tuple[tuple[int, int], ...] = ()
    """Runs of (samples at a time, times). A replay repeats them, to meet the same seeds."""
    dataset: Any = None
    iterator: Any = None
    next_read: tuple[int, int, int] = (0, 0, 0)
    """The epoch, position and size of the read that follows those two states."""
    ended: bool = False

    @property
    def samples(self) -> int:
        return sum(size * times for size, times in self.reads)

    @property
    def has_state(self) -> bool:
        return self.dataset is not None or self.iterator is not None

    @property
    def needs_replay(self) -> bool:
        return bool(self.reads) and not self.ended and not self.has_state

    def after(self, size: int) -> _Lane:
        if self.reads and self.reads[-1][0] == size:
            return replace(self, reads=(*self.reads[:-1], (size, self.reads[-1][1] + 1)))
        return replace(self, reads=(*self.reads, (size, 1)))


class Streamed:
    def __init__(self, settings: Settings, presharded: bool, ranks: DataParallel) -> None:
        self._ranks = ranks
        self._settings = settings
        self._presharded = presharded
        self._workers: int = settings.options.get("num_workers", 0)
        self._lanes = [_Lane()] * max(1, self._workers)
        self._turn = 0
        self._started: Iterator[Any] | None = None
        self._read_here = False
        """Whether this process's dataset has itself been read up to the lane's position."""
        # Only to have DataLoader check its keywords now.
        settings.data_loader(settings.dataset, persistent_workers=False)

    def batch_count(self) -> int:
        if not hasattr(self._settings.dataset, "__len__"):
            raise TypeError("this streaming dataset has no length")
        full = self._settings.full_step(1 if self._presharded else self._ranks.rank_and_size()[1])
        size = len(self._settings.dataset)
        return size // full if self._settings.drop_last else -(-size // full)

    def at_end(self) -> bool:
        return all(lane.ended for lane in self._lanes)

    def rewind(self) -> None:
        self._lanes = [replace(lane, reads=(), ended=False) for lane in self._lanes]
        self._turn = 0
        self._started = None

    def position(self) -> dict[str, Any]:
        return {
            "lanes": [dict(vars(lane)) for lane in self._lanes],
            "turn": self._turn,
            "shards": self._ranks.rank_and_size()[1] if self._presharded else None,
        }

    def seek(self, position: Mapping[str, Any]) -> None:
        self._lanes = [_Lane()] * len(self._lanes)
        self._read_here = False
        self.rewind()
        lanes = [_Lane(**lane) for lane in position["lanes"]]
        if not any(lane.reads for lane in lanes):
            if (len(lanes), position["shards"]) == (len(self._lanes), self.position()["shards"]):
                self._lanes = lanes
            elif any(lane.has_state for lane in lanes):
                _log.warning(
                    "%s starts epoch %d without its saved state, which is that of another "
                    "num_workers or number of shards.",
                    type(self._settings.dataset).__name__,
                    position["epoch"],
                )
            return
        if len(lanes) != len(self._lanes):
            raise ValueError(
                f"a stream cannot go on in the middle of an epoch with another num_workers: "
                f"it was read by {len(lanes)}, and is by {len(self._lanes)} now"
            )
        if position["shards"] != self.position()["shards"]:
            raise ValueError(
                "a presharded stream can go on in the middle of an epoch only with presharded=True "
                f"and the same number of ranks (saved: {position['shards'] or 'not presharded'})"
            )
        self._lanes, self._turn = lanes, position["turn"]
        if replayed := sum(lane.samples for lane in lanes if lane.needs_replay):
            _log.warning(
                "Restoring the position in %s by reading %d samples again. Give it state_dict() "
                "and load_state_dict() to avoid that, with any shuffled order in that state.",
                type(self._settings.dataset).__name__,
                replayed,
            )
            # Now, while the job is known to be restoring, and not within a step that is timed.
            self._started = self._start(position["epoch"])

    def batches(self, epoch: int) -> Iterator[Any]:
        messages = self._start(epoch) if self._started is None else self._started
        self._started = None
        for message in messages:
            if message is not None:
                index, self._lanes[message[0]], batch = message
                self._turn = index + 1
                yield batch
        if not any(lane.reads for lane in self._lanes):
            raise ValueError(
                f"{type(self._settings.dataset).__name__} gave no batch in epoch {epoch}: "
                "each iter() of a streaming dataset that has run out must start it again"
            )

    def _data_loader(self, epoch: int) -> Any:
        place = self._ranks.rank_and_size()
        starts = [_Lane() if self._read_here and not lane.reads else lane for lane in self._lanes]
        lanes = _Lanes(self._settings, self._presharded, place, epoch, starts, self._turn)
        # Workers learn their positions when they start, so they cannot be kept.
        return self._settings.data_loader(lanes, persistent_workers=False)

    def _start(self, epoch: int) -> Iterator[Any]:
        self._settings.announce(epoch)
        messages: Iterator[Any] = iter(self._data_loader(epoch))
        for _ in self._lanes:
            next(messages)
        if not self._workers and not self.at_end():
            self._read_here = True
        return messages


@dataclass
class _Lanes(IterableDataset[Any]):
    """Yields None once it is in position, then (lane index, position, batch)."""

    settings: Settings
    presharded: bool
    place: tuple[int, int]
    epoch: int
    lanes: list[_Lane]
    turn: int

    @property
    def base_seed(self) -> int:
        return self.settings.base_seed(self.epoch, self._shard)

    @property
    def _shard(self) -> int | None:
        # Ranks that share a stream must draw alike, or a stream that shuffles would differ.
        return self.place[0] if self.presharded else None

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        index = info.id if info else 0
        lane = self.lanes[index]
        samples = iter(()) if lane.ended else self._open(index, lane)
        yield None
        if index < self.turn:
            # DataLoader always starts with worker 0, and this one has had its turn.
            yield None
        rank, world_size = (0, 1) if self.presharded else self.place
        size = self.settings.full_step(world_size)
        while not lane.ended:
            with seeded(self._seed(index, lane.samples)):
                step = list(itertools.islice(samples, size if lane.reads else 1))
                if step and not lane.reads:
                    # In case the lane ends within its first batch.
                    lane = self._with_state(lane, samples, size)
                    step += itertools.islice(samples, size - 1)
            if not step or (len(step) < size and self.settings.drop_last):
                return
            with seeded(derive(self._seed(index, lane.samples), self.place[0])):
                batch = self.settings.batch(self.settings.part(step, rank, world_size))
            lane = lane.after(len(step))
            if len(step) < size:
                lane = replace(lane, ended=True)
            else:
                lane = self._with_state(lane, samples, size)
            yield index, lane, batch

    def _with_state(self, lane: _Lane, samples: Iterator[Any], size: int) -> _Lane:
        dataset = self.settings.dataset
        return replace(
            lane,
            dataset=_state_of(dataset),
            iterator=None if samples is dataset else _state_of(samples),
            next_read=(self.epoch, lane.samples, size),
        )

    def _open(self, index: int, lane: _Lane) -> Iterator[Any]:
        if lane.has_state and not lane.reads:
            epoch, position, size = lane.next_read
            earlier = replace(self, epoch=epoch)
            earlier._announce(index)
            earlier._read(earlier._load(index, lane), index, position, size)
            self._announce(index)
            lane = _Lane()
        samples = self._load(index, lane)
        position = 0
        for size, times in lane.reads if lane.needs_replay else ():
            for _ in range(times):
                position += len(self._read(samples, index, position, size))
        if lane.needs_replay and position != lane.samples:
            raise ValueError(
                f"the stream ended after {position} samples; the checkpoint is at {lane.samples}"
            )
        return samples

    def _announce(self, index: int) -> None:
        self.settings.announce(self.epoch)
        set_worker_seed(self.base_seed + index)

    def _load(self, index: int, lane: _Lane) -> Iterator[Any]:
        with seeded(self._seed(index, "open")):
            if lane.dataset is not None:
                self.settings.dataset.load_state_dict(copy.deepcopy(lane.dataset))
            samples: Any = iter(self.settings.dataset)
            if lane.iterator is not None:
                samples.load_state_dict(copy.deepcopy(lane.iterator))
        return samples  # type: ignore[no-any-return]

    def _read(self, samples: Iterator[Any], index: int, position: int, size: int) -> list[Any]:
        with seeded(self._seed(index, position)):
            return list(itertools.islice(samples, size))

    def _seed(self, index: int, position: int | str) -> int:
        return derive(self.settings.seed, self.epoch, self._shard, index, position)


def _state_of(source: Any) -> Any:
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        return copy.deepcopy(source.state_dict())
    return None
