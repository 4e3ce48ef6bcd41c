"""Models a rank's saves, as `memory_tier`, `save_task`, `done_files` and `backlog` make them."""

import dataclasses

from laststep._runtime.rank_io import Skip
from laststep._saving import backlog, frequent, placement
from laststep_common.formats import done_files, shared_memory
from laststep_common.protocol.messages import SaveResult
from laststep_sidecar.storage import manifest as layout
from tests.simulation.kernel import sleep
from tests.simulation.scenario import shard_name
from tests.simulation.volume import measured, publish_file_event

TRAITS = placement.Traits(needs_shared_directory=False)


@dataclasses.dataclass
class Unsettled:
    """A save that the coordinator has neither committed nor failed yet."""

    name: str
    blank: SaveResult
    began: float


class Saver:
    """Writes one rank's saves, and deletes the unsettled ones that newer saves have replaced."""

    def __init__(self, world, trainer):
        self._world, self._trainer, self._memory = world, trainer, trainer.pod.memory
        self._disk = trainer.pod.disk if world.scenario.bucket else world.volume
        """Where the rank's saves go if not to memory."""
        self._own = range(trainer.number, trainer.number + 1)
        self._unsettled, self._watching = [], False
        self.fails_once = self.superseded = False
        self.not_in_memory = None

    @property
    def may_stage(self):
        return placement.may_stage(self._orders, TRAITS)

    def holding(self, name):
        """Returns the volume from which the rank is to load the checkpoint that it resumes."""
        note = self._memory.folders[""].get(shared_memory.RESUME_FILE)
        is_gathered = note == shared_memory.resume_note(self._trainer.token, name)
        return self._memory if is_gathered and self._orders.memory_directory else self._disk

    def check_frequent_save(self, is_busy):
        """Returns why this rank would skip a frequent save, as `FrequentGate` decides, or None."""
        if is_busy or not self._trainer.link.peer:
            return Skip()
        has_room = self._memory.has_room(2 * self._world.scenario.shard_bytes)
        return None if has_room else Skip(frequent.NO_ROOM)

    def place(self, save, name):
        """Returns the volume for a save, as the first of the pod's ranks to reach it chooses."""
        trainer, memory = self._trainer, self._memory
        needs_storage = trainer.rank.needs_storage(save)
        if not self.may_stage or placement.skips_memory(self._orders, save, needs_storage):
            return self._disk
        if save.frequent:
            return memory
        own = placement.choose(
            save,
            connected=trainer.link.peer is not None,
            last_failed=memory.last_failed.get(trainer.token),
            fits=memory.has_room(self._world.scenario.shard_bytes),
        )
        choice = memory.folders.setdefault(shared_memory.PLACE_PREFIX + name, {"": own})[""]
        if choice == "memory":
            self.not_in_memory = None
            return memory
        self.not_in_memory = placement.LASTING_REASONS.get(choice, self.not_in_memory)
        return self._disk

    async def write(self, target, name, blank, data):
        """Writes the rank's share of a checkpoint and its done file, and returns the result."""
        world, trainer = self._world, self._trainer
        file, began, origin = shard_name(trainer.number), world.kernel.now, self._orders.origin
        folder = done_files.folder(name)
        writing = done_files.file_name(self._own, trainer.world_size, "writing")
        blank = dataclasses.replace(blank, staged=target is not world.volume)
        self.superseded = False
        if origin is not None:
            self._put(target, folder, writing, b"", make_folder=True)
            if not (target is self._memory and (world.scenario.bucket or blank.save.frequent)):
                self._watch(Unsettled(name, blank, began))
        if written := self._put(target, name, file, data[:1], make_folder=True):
            seconds = world.scenario.save_seconds * world.random.uniform(0.5, 1)
            written = await target.carry(seconds, lambda: self.superseded)
            written = written and not self.fails_once and self._put(target, name, file, data)
        result = dataclasses.replace(blank, seconds=world.kernel.now - began)
        if written:
            declared = dataclasses.replace(measured(file, data), reader=trainer.number)
            result = dataclasses.replace(result, files=(declared,) * world.scenario.declares)
        else:
            error = f"rank {trainer.number}: OSError: No space left on device"
            result = dataclasses.replace(result, error=error, superseded=self.superseded)
            if not self.superseded:
                self.fails_once = False
                world.publish("save_failed", trainer, name)
                if target is self._memory and not blank.save.frequent:
                    target.last_failed[trainer.token] = blank.save.ordinal
        if self._remove(target, folder, writing):
            path, entry = done_files.entry(name, origin, result, self._own, trainer.world_size)
            self._put(target, *path.split("/"), entry)
        if written and target is world.volume:
            world.publish("finished", name, list(self._own))
        return result

    async def write_rescued(self, number, name, blank, data):
        """Writes the share of the rank `number` in a rescue, and returns whether that worked."""
        world, memory, file = self._world, self._memory, shard_name(number)
        ranks, size = range(number, number + 1), self._trainer.world_size
        folder, writing = done_files.folder(name), done_files.file_name(ranks, size, "writing")
        if not memory.has_room(len(data)):
            return False
        self._put(memory, folder, writing, b"", make_folder=True)
        self._put(memory, name, file, data[:1], make_folder=True)
        await sleep(world.scenario.save_seconds * world.random.uniform(0.5, 1))
        if not (self._put(memory, name, file, data) and self._remove(memory, folder, writing)):
            return False
        declared = dataclasses.replace(measured(file, data), reader=number)
        result = dataclasses.replace(blank, files=(declared,))
        path, entry = done_files.entry(name, self._orders.origin, result, ranks, size)
        return self._put(memory, *path.split("/"), entry)

    @property
    def _orders(self):
        return self._trainer.rank.orders

    def _put(self, target, folder, file, data, make_folder=False):
        """Writes one file, and returns whether that worked."""
        if target.refuses_writes or not (make_folder or folder in target.folders):
            return False
        self._publish(target, "writing", folder, file, data)
        target.folders.setdefault(folder, {})[file] = data
        return True

    def _remove(self, target, folder, file):
        """Deletes one file, and returns whether that worked."""
        if target.refuses_writes or file not in target.folders.get(folder, ()):
            return False
        self._publish(target, "deleting", folder, file)
        del target.folders[folder][file]
        return True

    def _publish(self, target, event, *what):
        if target is self._world.volume:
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
        if not self._put(self._disk, done, done_files.SUPERSEDED, b""):
            return
        for file in done_files.finished(folders[done])[:1]:
            self._remove(self._disk, done, file)
        await sleep(self._trainer.latency(0.02))
        if layout.MANIFEST in folders.get(name, ()):
            return
        await sleep(self._trainer.latency(0.02))
        if all(self._remove(self._disk, name, file) for file in list(folders.get(name, ()))):
            folders.pop(name, None)
        for file in list(folders.get(done, ())):
            if file != done_files.SUPERSEDED:
                self._remove(self._disk, done, file)
