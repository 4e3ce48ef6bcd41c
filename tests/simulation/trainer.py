"""A rank's process: a toy script, and the training thread as `laststep.job` has it.

The decisions are the real `SyncState`'s. Where the library blocks, the methods here await.
"""

import math

from laststep._runtime.sync_state import SyncState, retry_seconds
from laststep.errors import Interrupted
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Hello, SaveResult
from tests.simulation.kernel import Flag, Process, sleep
from tests.simulation.saver import Saver
from tests.simulation.scenario import shard, shard_name, trained
from tests.simulation.sidecar import PROGRESS_SECONDS, SidecarConnection


class Crash(Exception):
    """The script ends with a traceback."""


class Group:
    """The ranks of one attempt, for their collectives."""

    def __init__(self):
        self.members = []
        self.broken = False

    def stir(self):
        for member in self.members:
            member.changed.set()

    def break_up(self):
        self.broken = True
        self.stir()


class Trainer(Process):
    def __init__(self, world, pod, token, number, world_size, on_exit):
        super().__init__(pod.node, f"{pod.uid}/rank-{number}")
        self._world, self._script, self._on_exit = world, world.scenario, on_exit
        self.pod, self.token, self.number, self.world_size = pod, token, number, world_size
        self.rank, self.changed = SyncState(), Flag(self.kernel)
        self.group = world.groups.setdefault(token, Group())
        self.group.members.append(self)
        self.weights = self.collectives = 0
        self.saving = self.hangs = self._saving_for_time = self.has_begun = False
        self.saver = Saver(world, self)
        self.link = self._refusal = self._wish = None
        self.spawn(self._main())

    def die(self, noticed=True):
        """`noticed`: its peers' connections are reset, rather than left hanging."""
        self.alive = False
        if self.link:
            self.link.close()
        if noticed:
            self.kernel.after(self.latency(0.1), self.group.break_up)

    async def _main(self):
        try:
            await sleep(self.latency(0.5))
            await self._begin()
            await self._train()
            self._world.tell("exported", self, self.rank.step, self.weights)
            code = 0
        except Interrupted as interruption:
            code = interruption.code
        except Crash as crash:
            self._world.tell("crashed", self, str(crash))
            code = 1
        await sleep(self.latency(0.1))
        self.link.flush()
        self._on_exit(self, code)

    async def _train(self):
        rank, script = self.rank, self._script
        if script.knows_total:
            rank.total, rank.next_check_step = script.steps, 0
        while rank.end is None and rank.step < script.steps:
            step = rank.step
            await sleep(self._about(script.step_seconds))
            if self.hangs:
                self._world.tell("hung", self)
                await Flag(self.kernel)
            await self._collective()
            self.weights = trained(self.weights, step)
            if step in script.manual_saves:
                self._wish, rank.next_check_step = {"loss": float(step * 7 % 5)}, 0
            if step == script.stop_at and self.number == script.stopper % self.world_size:
                await self._stop()
            await self._advance()
        if rank.end is None:
            await self._save(rank.finish("total" if script.knows_total else "finish"), None, False)

    def _about(self, seconds):
        return seconds * (1 + self.kernel.random.random()) / 2

    async def _collective(self):
        if not self._script.synchronised:
            return
        self.collectives += 1
        group, size = self.group, self.world_size
        group.stir()
        while sum(member.collectives >= self.collectives for member in group.members) < size:
            if group.broken:
                raise Crash("a peer is gone")
            await self.changed

    async def _begin(self):
        rank = self.rank
        hello = Hello(messages.VERSION, self.number, self.token)
        self.link = SidecarConnection(
            self, self.pod, hello, rank.status, self._hear, self._hear_refusal
        )
        await self._wait_until(lambda: rank.orders.gate != "closed", at_fence=False)
        if rank.orders.gate == "dismissed":
            raise Interrupted
        resume, self.has_begun = rank.orders.resume, True
        if resume:
            outer = self._enter("restore")
            await sleep(self._about(self._script.save_seconds))
            file = shard_name(self.number % resume.world_size)
            data = self.pod.disk.folders.get(resume.name, {}).get(file)
            self._world.tell("loaded", self, resume.name, data)
            if data is None or not data.replace(b" ", b"").isdigit():
                raise Crash("the checkpoint does not load")
            self.weights = int(data.split()[2])
            self._enter(outer)
        else:
            self._world.tell("loaded", self, None, None)
        if rank.end:
            rank.activity = "done"

    async def _advance(self):
        rank = self.rank
        rank.step += 1
        self.link.nudge(PROGRESS_SECONDS)
        save, only_wished, wish = None, False, None
        if rank.step >= rank.next_check_step:
            wish, self._wish = self._wish, None
            if rank.fenced:
                self._world.tell("fenced", self, rank.step, rank.orders.open_round)
            await self._wait_until(lambda: not rank.fenced)
            save, only_wished = rank.arrive(manual=wish is not None)
            if rank.activity in ("startup", "done"):
                rank.activity = "step"
        self._world.tell("stepped", self, rank.step, save)
        if save:
            await self._save(save, wish, only_wished and self._script.only_if_best)

    async def _stop(self):
        rank = self.rank
        if not (rank.end or rank.stop_decided):
            rank.ask_to_stop("converged")
            rank.next_check_step = 0
            await self._wait_until(lambda: rank.stop_answered)

    async def _save(self, save, metrics, only_if_best):
        rank, outer = self.rank, self._enter("save")
        self.saver.superseded |= rank.supersedes and self._saving_for_time
        while self.saving:
            await self.changed
        if not save.blocking:
            await self._wait_for_upload(save)
        await self._make(save, metrics, only_if_best)
        failures = 0
        while save.end and rank.orders.save_error:
            failures += 1
            await sleep(retry_seconds(failures))
            save = rank.repeat(save)
            self._enter("save")
            await self._make(save, metrics, only_if_best)
        leaves = save.interrupts and not rank.orders.save_error
        self._enter("done" if leaves or save.end else outer)
        if leaves:
            raise Interrupted(save.reason)
        if save.interrupts:
            await self._wait_until(lambda: rank.stop_answered)

    async def _wait_for_upload(self, save):
        began = self.kernel.now
        while self.link.peer and save.ordinal >= (self.rank.orders.saves_allowed or math.inf):
            await sleep(0.25)
            self._world.tell("held_up", self, self.kernel.now - began)

    async def _make(self, save, metrics, only_if_best):
        rank, name = self.rank, checkpoint_name(self.token, save)
        self._world.tell("saving", self, save, name, only_if_best)
        blank = SaveResult(save, stop=rank.stop, metrics=metrics or {}, only_if_best=only_if_best)
        self.saving, data = True, shard(self.number, save.step, self.weights)
        self._saving_for_time = save.reason in ("periodic", "hint") and metrics is None
        if self._script.background and not save.blocking:
            self.spawn(self._write(name, blank, data))
        else:
            await self._collective()
            await self._write(name, blank, data)
        if save.blocking:
            await self._wait_until(lambda: rank.settled(save), at_fence=False)

    async def _write(self, name, blank, data):
        self.rank.end_save(await self.saver.write(name, blank, data))
        self.saving = False
        self.changed.set()
        self.link.nudge()

    def _enter(self, activity):
        rank = self.rank
        outer, rank.activity = rank.activity, activity
        rank.beat += 1
        self.link.nudge(PROGRESS_SECONDS)
        return outer

    async def _wait_until(self, condition, at_fence=True):
        if condition():
            return
        self.rank.waiting = at_fence
        self.link.nudge()
        while not (self._refusal or condition()):
            await self.changed
        self.rank.waiting = False
        self.link.nudge(PROGRESS_SECONDS)
        if self._refusal:
            raise Crash(self._refusal)

    def _hear(self, orders):
        self.rank.apply_orders(orders)
        self.changed.set()

    def _hear_refusal(self, refusal):
        self._refusal = refusal
        self.changed.set()
