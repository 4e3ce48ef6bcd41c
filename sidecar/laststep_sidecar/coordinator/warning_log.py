"""What the coordinator logs: each thing that has gone wrong in the attempt, once."""

import logging
from collections.abc import Hashable, Iterator

from laststep_sidecar.app import Sidecar
from laststep_store.schema.record_cache import RecordCache

# The docs show this name, so users' log filters may rely on it.
log = logging.getLogger("laststep_sidecar.troubles")

Trouble = tuple[Hashable, str, dict[str, int]]
"""What tells it from others, its message, and further fields."""


def troubles(records: RecordCache) -> Iterator[Trouble]:
    rounds, checkpoint_state, watchdog_state = (
        records.rounds,
        records.checkpoint_state,
        records.watchdog_state,
    )
    if rounds and rounds.aborts:
        yield ("round", rounds.closed), "the round was aborted", {"round": rounds.closed}
    if checkpoint_state:
        for outcome in checkpoint_state.outcomes:
            if outcome.error:
                yield outcome.save, f"the save failed: {outcome.error}", {"step": outcome.save.step}
        for damage in checkpoint_state.set_aside:
            yield damage, f"a checkpoint is damaged, and is set aside: {damage}", {}
        if checkpoint_state.fatal:
            yield "fatal", checkpoint_state.fatal, {}
    if watchdog_state and (hang := watchdog_state.hang):
        yield "hang", f"no rank got anywhere for {hang.seconds:g} s, in {hang.activity}", {}


class WarningLog:
    def __init__(self, sidecar: Sidecar) -> None:
        self._sidecar = sidecar
        self._told: set[Hashable] = set()

    async def tell(self) -> None:
        worker = self._sidecar.worker
        if (attempt := worker.active) is None or not self._sidecar.is_coordinator:
            return
        told, self._told = self._told, set()
        for key, message, fields in troubles(worker.records):
            self._told.add((attempt.token, key))
            if (attempt.token, key) not in told:
                log.warning("%s", message, extra=fields)
