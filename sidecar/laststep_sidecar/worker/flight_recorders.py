"""Keeps the flight recorders that ranks dump after a hang in the job's checkpoint path.

Ranks write them straight to a volume. For a bucket they write to the staging directory, from which
the sidecar uploads them.
"""

import logging
from collections.abc import Iterable, Sequence

from laststep_common.formats.naming import FLIGHT_RECORDER_PREFIX, flight_recorder_name
from laststep_sidecar.context import Context
from laststep_sidecar.storage.backends.interface import MAX_READ_BYTES

log = logging.getLogger(__name__)

KEPT_ATTEMPTS = 3
"""Of how many attempts the flight recorders stay in the checkpoint path."""
ORDER_FILE = "laststep.flight-recorders.txt"
"""Lists the folders, oldest first. Their attempt numbers begin anew when a job is recreated."""


def in_order(folders: Iterable[str], listed: Sequence[str], current: str) -> list[str]:
    """Returns the folders of flight recorders among `folders`, oldest first.

    `listed` is the order that was last stored. Any folder that it lacks has been made since.
    """
    found = {name for name in folders if name.startswith(FLIGHT_RECORDER_PREFIX)} - {current}
    known = [name for name in dict.fromkeys(listed) if name in found]
    return [*known, *sorted(found.difference(known)), current]


class FlightRecorders:
    """Provides the task that uploads this pod's flight recorders, and deletes old ones."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._handled: tuple[str, int] | None = None
        """The attempt's token and the number of ranks that had dumped, when the task last acted."""

    async def keep(self) -> None:
        """Stores what ranks have dumped since the last call. An error is only logged."""
        worker = self._context.worker
        count = sum(status.dumped_flight_recorder for status in worker.ranks.values())
        if not (count and worker.attempt) or self._handled == (worker.attempt.token, count):
            return
        self._handled = worker.attempt.token, count
        folder = flight_recorder_name(worker.attempt.number, worker.attempt.token)
        is_first = worker.node_rank == 0
        try:
            if worker.saves_to_bucket:
                await self._upload(folder)
            if is_first:
                await self._delete_all_but_newest(folder)
        except OSError as error:
            log.warning("cannot keep the flight recorder in %s: %s", folder, error)

    async def _upload(self, folder: str) -> None:
        staging, storage = self._context.tiers.disk.files, self._context.storage().files
        for name, size in (await staging.sizes(folder)).items():
            if name.startswith("."):  # a rank is still writing it
                continue
            path = f"{folder}/{name}"
            if size > MAX_READ_BYTES:
                log.warning("%s is not uploaded, since it has over %d bytes", path, MAX_READ_BYTES)
            elif data := await staging.read(path):
                await storage.write(path, data)
            await staging.delete(path)

    async def _delete_all_but_newest(self, current: str) -> None:
        storage = self._context.storage().files
        listed = (await storage.read(ORDER_FILE) or b"").decode(errors="replace").split()
        names = in_order(await storage.folders(), listed, current)
        await storage.write(ORDER_FILE, "".join(f"{name}\n" for name in names).encode())
        for name in names[:-KEPT_ATTEMPTS]:
            await storage.delete_folder(name)
