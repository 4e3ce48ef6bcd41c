"""Compares a streaming dataset between ranks, and has all ranks end each epoch together.

It uses the process group's key-value store, and no collective. So it cannot get out of order with
the script's collectives, and a rank that reads a Loader alone only waits for a bounded time.
"""

from __future__ import annotations

import contextlib
import json
import time
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import distributed

from laststep.errors import UsageError
from laststep_common.backoff import backoff_seconds

_built: Counter[int] = Counter()
_PEERS_DIFFER = (
    "ranks that must get the same batches, such as tensor-parallel peers, read different streams. "
    "Split and seed the stream by the data-parallel rank and not by the global one, or not at all"
)
_SOME_DIFFER = (
    "the stream is the same on some data-parallel ranks and differs on others, so some samples "
    "would be used twice. Split it by the data-parallel rank, or not at all"
)
_OVERLAP = (
    "the ranks' streams hold the same samples in different orders, so an epoch would use each "
    "sample several times. Shuffle with the same seed on every rank"
)
_DRIFTED = (
    "in epoch {epoch} the stream differs between ranks that read the same stream before. Shuffle "
    "it with the same seed on those ranks in every epoch"
)


def is_split(summaries: list[str], mine: list[int], other: list[int], claimed: bool) -> bool:
    """Returns whether the data-parallel ranks read different samples from a streaming dataset.

    `summaries` has one checksum for each rank, of its first samples. `mine` and `other` have one
    for each of those samples, on this rank and on another. `claimed` is the script's `presharded`
    argument. Raises `UsageError` if only some ranks read the same samples, or if theirs overlap.
    """
    if len(set(summaries)) == 1:
        # Samples that all look alike prove nothing.
        return claimed and len(set(mine)) < 2
    if len(set(summaries)) < len(summaries):
        raise UsageError(_SOME_DIFFER)
    # Samples that repeat within a stream, as when drawn with replacement, may repeat across them.
    are_distinct = len(set(mine)) >= max(0.9 * len(mine), 4)
    if are_distinct and len(set(mine) & set(other)) > (0.5 if claimed else 0.1) * len(mine):
        raise UsageError(_OVERLAP + ("" if claimed else ", or pass presharded=True if it is meant"))
    return True


class StreamRanks:
    """Lets the ranks exchange checksums and batch counts of one Loader's streaming dataset.

    The ranks' Loaders are matched by `site`, the line of the script that built them. In the
    methods, `place` is this rank's data-parallel index and the number of data-parallel ranks.
    """

    def __init__(self, site: int) -> None:
        _built[site] += 1
        self._name = f"laststep/stream/{site}/{_built[site]}"
        self.epoch: int | None = None
        """The epoch whose first samples this rank has offered for comparison."""
        self._mine: list[int] = []

    @property
    def _store(self) -> Any:
        """The default process group's key-value store."""
        return distributed.distributed_c10d._get_default_store()

    @staticmethod
    def exist() -> bool:
        """Returns whether there are other ranks that can be reached."""
        return (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size() > 1
        )

    def _keys(self, topic: str, epoch: int | None, size: int) -> list[str]:
        """Returns each rank's key in the process group's store for one topic and epoch."""
        return [f"{self._name}/{topic}/{epoch}/{rank}" for rank in range(size)]

    def offer(self, epoch: int, place: tuple[int, int], read: Callable[[], list[int]]) -> None:
        """Publishes checksums of this rank's first samples, so that the ranks can `compare` them.

        `read` returns the checksums, and `place` is the data-parallel rank and size. Raises
        `UsageError` if a rank that must get the same batches as this one has published others.
        """
        rank, size = place
        self._store.set(self._keys("reading", epoch, size)[rank], "")
        self.epoch, self._mine = epoch, read()
        text = json.dumps(self._mine)
        if not self._agrees(self._keys("samples", epoch, size)[rank], text):
            raise UsageError(_PEERS_DIFFER)
        self._store.set(self._keys("summary", epoch, size)[rank], str(zlib.crc32(text.encode())))

    def compare(self, place: tuple[int, int], claimed: bool, timeout_seconds: float) -> bool | None:
        """Returns whether the data-parallel ranks read different samples from a streaming dataset.

        It waits for each rank to publish the checksums of its first samples with `offer`, and
        returns `None` if one has not begun to read within `timeout_seconds`. `place` is the
        data-parallel rank and size, and `claimed` is the script's `presharded` argument.
        """
        (rank, size), store = place, self._store
        summaries = self._keys("summary", self.epoch, size)
        if not _wait(lambda: store.check(self._keys("reading", self.epoch, size)), timeout_seconds):
            return None
        self._require(lambda: store.check(summaries), "read its first samples")
        other = json.loads(store.get(self._keys("samples", self.epoch, size)[(rank + 1) % size]))
        return is_split(store.multi_get(summaries), self._mine, other, claimed)

    def require_same_start(self, epoch: int, shard: int | None, checksum: int) -> None:
        """Raises `UsageError` if ranks that share a stream begin `epoch` with different samples.

        `checksum` is that of this rank's first samples. `shard` is its data-parallel rank if each
        such rank has a stream of its own, and `None` if all ranks read the same stream.
        """
        if not self._agrees(f"{self._name}/start/{epoch}/{shard}", str(checksum)):
            raise UsageError(_DRIFTED.format(epoch=epoch))

    def _agrees(self, key: str, value: str) -> bool:
        """Sets `key` unless another rank has set it, and returns whether it now holds `value`."""
        return bool(self._store.compare_set(key, "", value).decode() == value)

    def report(self, epoch: int, place: tuple[int, int], batches: int, ended: bool) -> None:
        """Tells the other ranks how many batches this rank has read from its stream in `epoch`.

        `ended` says that there will be no more, and `place` is the data-parallel rank and size. A
        rank whose stream ends early learns from these counts how long to repeat its batches.
        """
        key = f"{self._name}/batches/{epoch}/{place[0]}"
        # The process group may be gone by the time that the script drops its iterator.
        with contextlib.suppress(ValueError, RuntimeError) if ended else contextlib.nullcontext():
            self._store.set(key, json.dumps([batches, ended]))

    def any_has_more(self, epoch: int, size: int, batches: int) -> bool:
        """Returns whether any of the `size` ranks gets more than `batches` batches in `epoch`.

        It waits until one of them has reported more, or all have reported the end of their streams.
        """
        keys, store = self._keys("batches", epoch, size), self._store
        reports: list[list[Any]] = []

        def is_known() -> bool:
            reports[:] = map(json.loads, store.multi_get(keys)) if store.check(keys) else []
            more = any(count > batches for count, _ in reports)
            return more or (bool(reports) and all(ended for _, ended in reports))

        self._require(is_known, "asked its Loader for the next batch")
        return any(count > batches for count, _ in reports)

    def _require(self, condition: Callable[[], bool], what: str) -> None:
        """Waits for `condition`, and raises `TimeoutError` after the process group's timeout."""
        seconds = self._store.timeout.total_seconds()
        if not _wait(condition, seconds):
            raise TimeoutError(
                f"another rank has not {what} within {seconds:.0f} s. Every rank must iterate over "
                "this Loader. If its stream is that slow, raise the process group's timeout"
            )


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls `condition` for up to `seconds`, and returns whether it became true."""
    # By polling, since the store's own wait() logs an error when it gives up.
    deadline, polls = time.monotonic() + seconds, 0
    while not condition():
        if time.monotonic() >= deadline:
            return False
        polls += 1
        time.sleep(backoff_seconds(polls, first=0.001, longest=0.1))
    return True
