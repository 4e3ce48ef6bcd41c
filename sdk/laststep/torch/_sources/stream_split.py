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
    """Tracks whether the data-parallel ranks read the same streaming dataset, or a shard each.

    It goes by the script's `presharded` argument until the ranks have compared their first samples.
    If they show that argument to be wrong, it is overruled, or `UsageError` is raised if batches
    have already been used.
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
        """Returns `(index, count)`: this rank keeps every `count`th sample, starting at `index`.

        That is `(0, 1)` if the streaming dataset already yields only this rank's samples.
        """
        return (0, 1) if self.by_rank else self._ranks.rank_and_size()

    def shards(self) -> int | None:
        """Returns how many ranks the streaming dataset is split between, or `None` if it is not."""
        return self._ranks.rank_and_size()[1] if self.by_rank else None

    def restore(self, shards: int | None) -> None:
        """Takes from a checkpoint whether the streaming dataset is split between the ranks.

        `shards` is an earlier result of `self.shards()`. The ranks then need not compare samples.
        """
        self.compared, self.by_rank = True, shards is not None

    def epoch_ended(self) -> None:
        """Notes that this rank has read an epoch to its end."""
        self._has_read_unchecked = not self.compared

    def compare(self, epoch: int, read: Callable[[], list[int]], is_training_loop: bool) -> None:
        """Finds out whether the streaming dataset is split by rank, by comparing the first samples.

        `read` returns the checksums of this rank's first samples. It gives up if the other ranks do
        not begin to read in time, as when only one rank evaluates, and waits longer if
        `is_training_loop`. Raises `UsageError` if the ranks' samples are only partly the same.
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
        """Tries again, without waiting, to compare the ranks' first samples of a streaming dataset.

        This is for when `compare` has given up because another rank began to read late.
        """
        if not self.compared and self._others.epoch is not None and StreamRanks.exist():
            place = self._ranks.rank_and_size()
            by_rank = self._others.compare(place, self.presharded, 0) if place[1] > 1 else None
            if by_rank is not None:
                self._accept(by_rank, may_change=False)

    def _accept(self, by_rank: bool, may_change: bool) -> None:
        """Records `by_rank`: whether the ranks were found to read different samples of the dataset.

        Raises `UsageError` if the opposite was assumed so far and `may_change` is false, as it is
        once batches have been used. It also raises if a split dataset has a `global_batch_size`.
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
