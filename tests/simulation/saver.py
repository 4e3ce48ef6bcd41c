"""Models a rank's writes to its disk, as `save_task`, `done_files` and `backlog` make them."""

import dataclasses

from laststep._saving import backlog
from laststep_common.formats import done_files
from laststep_common.protocol.messages import SaveResult
from laststep_sidecar.storage import manifest as layout
from tests.simulation.kernel import sleep
from tests.simulation.scenario import shard_name
from tests.simulation.volume import SLOW_SAVE_SECONDS, measured, publish_file_event

# A write that takes longer looks this often whether a notice's save is waiting for it.
PIECE_SECONDS = 0.5


@dataclasses.dataclass
class Unsettled:
    """A save that the coordinator has neither committed nor failed yet."""

    name: str
    blank: SaveResult
    began: float


class Saver:
    """Writes one rank's saves, and deletes the unsettled ones that newer saves have replaced."""

    def __init__(self, world, trainer):
        self._world, self._trainer, self._disk = world, trainer, trainer.pod.disk
        self._own = range(trainer.number, trainer.number + 1)
        self._unsettled, self._watching = [], False
        self.fails_once = self.superseded = False

    async def write(self, name, blank, data):
        """Writes the rank's share of a checkpoint and its done file, and returns the result."""
        world, trainer = self._world, self._trainer
        file, began, origin = shard_name(trainer.number), world.kernel.now, self._orders.origin
        folder = done_files.folder(name)
        writing = done_files.file_name(self._own, trainer.world_size, "writing")
        self.superseded = False
        if origin is not None:
            self._put(folder, writing, b"", make_folder=True)
            self._watch(Unsettled(name, blank, began))
        if written := self._put(name, file, data[:1], make_folder=True):
            left = world.scenario.save_seconds * world.random.uniform(0.5, 1)
            left += self._disk.slowness(SLOW_SAVE_SECONDS)
            while left > 0 and not self.superseded:
                await sleep(min(left, PIECE_SECONDS))
                left -= PIECE_SECONDS
            written = left <= 0 and not self.fails_once and self._put(name, file, data)
        result = dataclasses.replace(blank, seconds=world.kernel.now - began)
        if written:
            files = (measured(file, data),) if world.scenario.declares else ()
            result = dataclasses.replace(result, files=files)
        else:
            error = f"rank {trainer.number}: OSError: No space left on device"
            result = dataclasses.replace(result, error=error, superseded=self.superseded)
            if not self.superseded:
                self.fails_once = False
                world.publish("save_failed", trainer, name)
        if self._remove(folder, writing):
            path, entry = done_files.entry(name, origin, result, self._own, trainer.world_size)
            self._put(*path.split("/"), entry)
        if written and not world.scenario.bucket:
            world.publish("finished", name, list(self._own))
        return result

    @property
    def _orders(self):
        return self._trainer.rank.orders

    def _put(self, folder, file, data, make_folder=False):
        """Writes one file, and returns whether that worked."""
        if self._disk.refuses_writes or not (make_folder or folder in self._disk.folders):
            return False
        self._publish("writing", folder, file, data)
        self._disk.folders.setdefault(folder, {})[file] = data
        return True

    def _remove(self, folder, file):
        """Deletes one file, and returns whether that worked."""
        if self._disk.refuses_writes or file not in self._disk.folders.get(folder, ()):
            return False
        self._publish("deleting", folder, file)
        del self._disk.folders[folder][file]
        return True

    def _publish(self, event, *what):
        if self._disk is self._world.volume:
            publish_file_event(self._world, event, self._trainer, self._trainer.token, *what)

    @property
    def _writers(self):
        """The ranks that write to the same disk as this one."""
        script, number = self._world.scenario, self._trainer.number
        if not script.bucket:
            return range(self._trainer.world_size)
        first = number - number % script.ranks_per_worker
        return range(first, first + script.ranks_per_worker)

    def _watch(self, save):
        """Tracks a new save, if this rank is the one that deletes replaced saves on its disk."""
        if self._trainer.number == self._writers.start:
            self._unsettled.append(save)
            if not self._watching:
                self._watching = True
                self._trainer.after(backlog.PATIENCE_SECONDS, self._prune)

    def _prune(self):
        """Deletes the unsettled saves that newer ones have replaced."""
        rank, now, writers = self._trainer.rank, self._world.kernel.now, self._writers
        saves = self._unsettled = [s for s in self._unsettled if not rank.settled(s.blank.save)]
        self._watching = bool(saves)
        if saves:
            self._trainer.after(2 * backlog.POLL_SECONDS, self._prune)
        uses_bucket, folders = self._world.scenario.bucket, self._disk.folders
        overdue = [save for save in saves if now - save.began > backlog.PATIENCE_SECONDS]
        if not overdue or (uses_bucket and self._trainer.link.peer):
            return
        states = [
            (
                save.blank,
                done_files.status_of(folders.get(done_files.folder(save.name), ()), writers),
            )
            for save in saves
        ]
        sealed = sum(layout.MANIFEST in files for files in folders.values())
        room = 1 if uses_bucket else max(1, self._orders.keep - sealed)
        expendable = backlog.expendable(states, self._orders, room, writers.start == 0)
        for save in overdue:
            if save.blank.save.ordinal in expendable and not self._disk.refuses_writes:
                self._unsettled.remove(save)
                self._trainer.spawn(self._delete(save.name))

    async def _delete(self, name):
        """Deletes a save in the same steps as `backlog`, unless a coordinator is committing it."""
        folders, done = self._disk.folders, done_files.folder(name)
        if layout.MANIFEST in folders.get(name, ()):
            return
        await sleep(self._trainer.latency(0.02))
        if not self._put(done, done_files.SUPERSEDED, b""):
            return
        for file in done_files.finished(folders[done])[:1]:
            self._remove(done, file)
        await sleep(self._trainer.latency(0.02))
        if layout.MANIFEST in folders.get(name, ()):
            return
        await sleep(self._trainer.latency(0.02))
        if all(self._remove(name, file) for file in list(folders.get(name, ()))):
            folders.pop(name, None)
        for file in list(folders.get(done, ())):
            if file != done_files.SUPERSEDED:
                self._remove(done, file)
