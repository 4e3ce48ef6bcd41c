"""Probes the job's storage, to notice within seconds when an outage begins and when it ends."""

import logging

from laststep_common.protocol.messages import MAX_TEXT_LENGTH
from laststep_sidecar.context import Context
from laststep_sidecar.stopwatch import Stopwatch

log = logging.getLogger(__name__)

# The pauses between two probes: in an outage, during an upload, and otherwise.
OUTAGE_PROBE_SECONDS = 1.0
UPLOAD_PROBE_SECONDS = 5.0
IDLE_PROBE_SECONDS = 10.0


class OutageWatch:
    """Provides the task that keeps `Worker.outage` current, in a worker that uploads."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._since_contact = Stopwatch()
        self._contacts = 0
        """How many uploads and probes have ended. Each shows whether the storage works."""
        self.last_outage = float("-inf")
        """When the storage was last found down, or back, on the monotonic clock."""

    def upload_succeeded(self) -> None:
        """Notes that the storage has just worked, which puts the next probe off."""
        self._contacts += 1

    async def watch(self) -> None:
        """Probes the storage if that is due. Between saves, only the coordinator does."""
        worker, queue = self._context.worker, self._context.worker.queue
        is_busy = bool(worker.holdings.uploading or (queue and queue.waiting))
        state = (queue, is_busy, self._contacts)
        silence = self._since_contact.read(state, self._context.clock.monotonic())
        watches = queue and queue.node_rank == 0 and queue.attempt.stage == "running"
        if worker.outage or is_busy:
            if silence >= (OUTAGE_PROBE_SECONDS if worker.outage else UPLOAD_PROBE_SECONDS):
                await self.probe(write=True)
        elif watches and silence >= IDLE_PROBE_SECONDS:
            await self.probe(write=False)

    async def probe(self, *, write: bool) -> None:
        """Tests the storage with a tiny request, and notes in `Worker.outage` if it is down."""
        worker = self._context.worker
        was_down = worker.outage is not None
        try:
            await self._context.storage().files.probe(write)
        except OSError as error:
            if not worker.outage:  # the first cause stays, since each new text would be a write
                log.warning("%s; saves wait until the storage is back", error)
                worker.set_outage(str(error)[:MAX_TEXT_LENGTH])
        else:
            if was_down:
                log.info("the storage is back")
                worker.set_outage(None)
        if was_down or worker.outage:
            self.last_outage = self._context.clock.monotonic()
        self._contacts += 1
