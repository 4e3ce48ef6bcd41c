"""Logs on the coordinator each problem that the job's records show, once per attempt."""

import logging
from collections.abc import Hashable, Iterator

from laststep_common.log_once import LogOnce
from laststep_sidecar.context import Context
from laststep_store.schema.record_cache import RecordCache

# The docs show this name, so users' log filters may rely on it.
log = logging.getLogger("laststep_sidecar.troubles")


def _problems(records: RecordCache) -> Iterator[tuple[Hashable, str, dict[str, int]]]:
    """Yields each aborted sync round, failed save, damaged checkpoint, fatal error and hang.

    Each comes as a key by which it is logged only once, a message, and extra fields for the log
    line.
    """
    if (rounds := records.rounds) and rounds.aborts:
        yield ("round", rounds.closed), "the round was aborted", {"round": rounds.closed}
    if state := records.checkpoint_state:
        for outcome in state.outcomes:
            if outcome.error:
                yield outcome.save, f"the save failed: {outcome.error}", {"step": outcome.save.step}
        for damage in state.set_aside:
            yield damage, f"a checkpoint is damaged, and is set aside: {damage}", {}
        if state.fatal:
            yield "fatal", state.fatal, {}
    if records.watchdog_state and (hang := records.watchdog_state.hang):
        message = (
            f"no rank made progress for {hang.seconds:g} s, in {hang.activity}. If that can take "
            f"so long, raise spec.timeouts"
        )
        if hang.stall and hang.stall.is_permanent:
            message = f"no rank can make progress: {hang.stall.message}"
        yield "hang", message, {}


class WarningLog:
    """A task that logs aborted sync rounds, failed saves, damaged checkpoints and hangs."""

    def __init__(self, context: Context) -> None:
        self._worker = context.worker
        self._once = LogOnce(log)

    async def log_new_problems(self) -> None:
        """Logs each problem in the job's records that was not there at the previous call."""
        if (attempt := self._worker.active) is None or self._worker.node_rank != 0:
            return
        current = set()
        for key, message, fields in _problems(self._worker.records):
            current.add((attempt.token, key))
            self._once.warning((attempt.token, key), "%s", message, extra=fields)
        self._once.reset(keep=current)
