"""Decides whether all ranks read the same stream, or each rank has a stream of its own."""

from __future__ import annotations

from collections.abc import Callable

from laststep.errors import UsageError
from laststep.torch._parallel.mesh import DataParallel
from laststep.torch._sources.settings import LoaderSettings
from laststep.torch._sources.stream_ranks import StreamRanks

PEER_TIMEOUT_SECONDS = {True: 120.0, False: 10.0}
"""How long a rank waits for the others to begin reading, by whether it is about to train."""


class StreamSplit:
    """What one Loader knows of how its stream is split between the data-parallel ranks.

    The script's `presharded` argument is believed until the ranks have compared their first
    samples. A comparison corrects that belief, or raises if batches have been used under it.
    """

    def __init__(
        self, settings: LoaderSettings, presharded: bool, ranks: DataParallel, others: StreamRanks
    ) -> None:
        self._settings, self._ranks, self._others = settings, ranks, others
        self.presharded = presharded
        """Whether the script says that the stream is split by rank."""
        self.by_rank = presharded
        """Whether each rank is taken to have a stream of its own."""
        self.compared = False
        """Whether `by_rank` comes from a comparison of several ranks."""
        self._has_waited = False
        """Whether a training loop has waited for the other ranks, which it does only once."""
        self._has_read_unchecked = False
        """Whether a whole epoch was read before the ranks had been compared."""

    def share(self) -> tuple[int, int]:
        """Returns which part of each step's samples this rank keeps, and the number of parts."""
        return (0, 1) if self.by_rank else self._ranks.rank_and_size()

    def shards(self) -> int | None:
        """Returns the number of separate streams, or `None` if all ranks read the same stream."""
        return self._ranks.rank_and_size()[1] if self.by_rank else None

    def restore(self, shards: int | None) -> None:
        """Takes from a checkpoint whether the stream is split by rank, as `shards` returned it."""
        self.compared, self.by_rank = True, shards is not None

    def epoch_ended(self) -> None:
        """Notes that this rank has read an epoch to its end."""
        self._has_read_unchecked = not self.compared

    def compare(self, epoch: int, read: Callable[[], list[int]], is_training_loop: bool) -> None:
        """Compares the ranks' first samples, whose checksums `read` returns for this rank.

        It gives up if the other ranks do not begin to read in time, as when only one rank
        evaluates. Raises `UsageError` if the streams are neither shared nor cleanly split.
        """
        if self.compared or not StreamRanks.exist():
            return
        place, is_first = self._ranks.rank_and_size(), self._others.epoch is None
        if is_first:
            self._others.offer(epoch, place, read)
        if place[1] == 1:
            return
        may_change = not self._has_read_unchecked
        waits = may_change and (is_first or (is_training_loop and not self._has_waited))
        self._has_waited = self._has_waited or is_training_loop
        timeout = PEER_TIMEOUT_SECONDS[is_training_loop] if waits else 0
        if (by_rank := self._others.compare(place, self.presharded, timeout)) is not None:
            self._accept(by_rank, may_change)

    def finish_comparison(self) -> None:
        """Compares the ranks' first samples now, if some came too late for the epoch's start."""
        if not self.compared and self._others.epoch is not None and StreamRanks.exist():
            place = self._ranks.rank_and_size()
            by_rank = self._others.compare(place, self.presharded, 0) if place[1] > 1 else None
            if by_rank is not None:
                self._accept(by_rank, may_change=False)

    def _accept(self, by_rank: bool, may_change: bool) -> None:
        """Records whether the ranks' comparison has found the stream to be split by rank.

        Raises `UsageError` if batches were already used under the opposite belief, or if a split
        stream has a `global_batch_size`.
        """
        name = type(self._settings.dataset).__name__
        if by_rank != self.by_rank and not may_change:
            raise UsageError(
                f"{name} is {'split by rank' if by_rank else 'the same on all ranks'}, which "
                f"showed only after this rank had begun to use it: pass presharded={by_rank}"
            )
        if by_rank and self._settings.global_batch_size:
            raise UsageError(
                f"{name} is split by rank, so it gives other samples at another world size "
                "and can have no global_batch_size: pass the whole stream on every rank"
            )
        self.compared, self.by_rank = True, by_rank
