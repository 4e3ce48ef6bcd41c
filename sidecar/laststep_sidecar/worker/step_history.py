"""Stores checksums of the ranks' training steps in etcd, and reads those of earlier attempts.

The checksums, called step digests, cover each step's batch and random state. `repeats.py` compares
them when a resume trains the same steps again.
"""

import contextlib
import math

from laststep_common.protocol.messages import recording_ranks
from laststep_sidecar.context import Context
from laststep_sidecar.worker import validation
from laststep_store.schema import keys, record_cache
from laststep_store.schema.records import Attempt, StepHistory


class StepHistorySync:
    """Provides the task that keeps checksums of each step's batch and random state in etcd.

    After a resume they show whether the steps that are trained again match their first run.
    """

    def __init__(self, context: Context, seconds_between_writes: float) -> None:
        self._context, self._seconds_between_writes = context, seconds_between_writes
        self._written = -math.inf

    async def exchange(self) -> None:
        """Writes the checksums of the ranks' latest training steps to the store, if that is due.

        The first call in an attempt instead reads those of earlier attempts, to compare with.
        """
        context, worker = self._context, self._context.worker
        attempt, repeats = worker.active, worker.repeats
        if attempt is None or attempt.stage == "ended":
            return
        # The keys are numbered rather than named after ranks, so that a resize leaves none behind.
        names = {
            rank: f"{keys.STEPS}{number}"
            for number, rank in enumerate(recording_ranks(attempt.world_size))
            if rank in worker.ranks
        }
        if names and repeats.earlier is None:
            values = await context.store.read(context.job.prefix + keys.STEPS)
            repeats.histories_loaded(attempt, self._decode(attempt, values))
            return
        ranks = {rank: worker.ranks[rank] for rank in names}
        changed = repeats.unstored(attempt, context.records.checkpoint_state, ranks)
        now = context.clock.monotonic()
        # An attempt that is ending has no later moment to write at.
        is_due = attempt.stage == "ending" or now - self._written >= self._seconds_between_writes
        if changed and is_due:
            transaction = context.records.transaction(attempt.token)
            for rank, history in changed.items():
                transaction.put(names[rank], history)
            await transaction.commit(context.store)
            repeats.histories_stored(changed)
            self._written = now

    def _decode(self, attempt: Attempt, values: dict[str, bytes]) -> dict[int, StepHistory]:
        """Parses the records of training steps that were read from etcd, and returns them by rank.

        A record that is garbled or too large is left out.
        """
        found = {}
        for number, rank in enumerate(recording_ranks(attempt.world_size)):
            with contextlib.suppress(KeyError, ValueError):
                value = values[f"{self._context.job.prefix}{keys.STEPS}{number}"]
                history = record_cache.decode(StepHistory, value)
                validation.check_series(history.series)
                found[rank] = history
        return found
