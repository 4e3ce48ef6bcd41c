"""Models a rank's process: a toy script that runs on the library's real core.

`SyncState` and `TrainingThread` are production code. `SimulatedIO` gives them their waits and
writes on the virtual clock, as `BlockingIO` does with threads and files.
"""

import collections
import contextlib
import dataclasses
import math

from laststep._runtime.rank_io import SaveRequest, Skip
from laststep._runtime.sync_state import SyncState
from laststep._runtime.training_thread import TrainingThread
from laststep.errors import Interrupted, SaveFailed, UsageError
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Hello, LoggedError
from tests.simulation.kernel import Flag, Process, sleep
from tests.simulation.rescuer import Rescuer
from tests.simulation.saver import Saver
from tests.simulation.scenario import shard, shard_name, trained
from tests.simulation.sidecar import PROGRESS_SECONDS, SidecarConnection

UPDATE_SHARE = 0.1
"""The part of a step that follows its collective, in a job with frequent saves."""
PEER_ERROR = LoggedError("peer", "Connection closed by peer")


class Crash(Exception):
    """An error that ends the toy script with a traceback."""


class Group:
    """The process group of one attempt, in whose collectives the ranks wait for each other."""

    def __init__(self):
        self.ranks = []
        self.broken = False
        self.skips = collections.defaultdict(list)
        """Each rank's answer on whether to skip the frequent save of a step, if they must agree."""

    @property
    def is_cut(self):
        """Whether the network lets no collective finish."""
        return any(trainer.host.cuts for trainer in self.ranks)

    def wake_all(self):
        for trainer in self.ranks:
            trainer.changed.set()

    def break_up(self):
        self.broken = True
        self.wake_all()


class Trainer(Process):
    """One rank's process. The hash in `weights` stands for the model that the script trains."""

    def __init__(self, world, pod, token, number, world_size, on_exit):
        super().__init__(pod.node, f"{pod.uid}/rank-{number}")
        self._world, self._script, self._on_exit = world, world.scenario, on_exit
        self.pod, self.token, self.number, self.world_size = pod, token, number, world_size
        self.rank, self.changed = SyncState(), Flag(self.kernel)
        self.group = world.groups.setdefault(token, Group())
        self.group.ranks.append(self)
        self.weights = self.collectives = 0
        self.saving = self.hangs = self.has_begun = False
        self.point = None
        """Which of the injector's `FREQUENT_PHASES` or `STEP_POINTS` the rank is in, if any."""
        self.raises = self.has_crashed = False
        self.logged_error = None
        self.saver, self.rescuer = Saver(world, self), Rescuer(world, self)
        self.link = None
        self._io = SimulatedIO(world, self)
        self._thread = TrainingThread(self.rank, self._io)
        self._step_is_unannounced = False
        self.spawn(self._main())

    def die(self, noticed=True):
        """Ends the process. If `noticed`, its peers' collectives fail rather than hang."""
        self.alive = False
        if self.link:
            self.link.close()
        if noticed:
            self.kernel.after(self.latency(0.1), self.group.break_up)

    async def _main(self):
        try:
            await sleep(self.latency(0.5))
            await self._join()
            await self._train()
            self._world.publish("exported", self, self.rank.step, self.weights)
            code = 0
        except Interrupted as interruption:
            code = interruption.code
        except (Crash, SaveFailed, UsageError) as crash:
            if self.raises:
                self._world.publish("rank_killed", self)
            self._world.publish("crashed", self, str(crash))
            code, self.has_crashed = 1, True
            if self.rank.end is None and self._thread.ended_by is None:
                await self.rescuer.wait_before_exit(self.logged_error not in (None, PEER_ERROR))
        await sleep(self.latency(0.1))
        self.link.flush()
        self._on_exit(self, code)

    async def _train(self):
        rank, script = self.rank, self._script
        if script.knows_total:
            rank.set_total(script.steps)
        while rank.end is None and rank.step < script.steps:
            step = rank.step
            await (self._step_in_parts(step) if script.rescue else self._step(step))
            request = SaveRequest({"loss": float(step * 7 % 5)}, script.only_if_best)
            if step in script.manual_saves and not script.saves_between_steps:
                self._thread.defer_save(request)
            if step == script.stop_at and self.number == script.stopper % self.world_size:
                await self._thread.stop("converged")
            await self._advance()
            if step in script.manual_saves and script.saves_between_steps and not rank.end:
                await self._thread.save_now(request)
        await self._thread.finish("total" if script.knows_total else "finish")

    async def _step(self, step):
        script = self._script
        await sleep(self._about(script.step_seconds * (1 - UPDATE_SHARE * script.frequent)))
        await self._reduce()
        if script.frequent:
            with self.at("update"):
                await sleep(self._about(script.step_seconds * UPDATE_SHARE))
        self.weights = trained(self.weights, step)

    async def _step_in_parts(self, step):
        """Trains a step of which each part can be struck, and whose update tears the weights."""
        await self._spend("forward", 0.3)
        await self._spend("backward", 0.5)
        await self._reduce()
        await self._spend("reduced", 0.1)
        updated, self.weights = trained(self.weights, step), self.weights + 1
        await self._spend("update", 0.1)
        self.weights = updated

    async def _spend(self, point, share):
        with self.at(point):
            await sleep(self._about(self._script.step_seconds * share))
        if self.raises:
            if self.kernel.random.random() < 0.3:  # a `finally` block destroys the process group
                self.group.break_up()
            raise Crash("the script has raised")

    async def _reduce(self):
        if self.hangs:
            self._world.publish("hung", self)
            await Flag(self.kernel)
        with self.at("collective"):
            await self.collective()

    @contextlib.contextmanager
    def at(self, point):
        """Shows the injector where the rank is, if its job makes frequent saves or rescues."""
        if self._script.frequent or self._script.rescue:
            self.point = point
            self._world.publish("reached", self, point)
        yield
        self.point = None

    def _about(self, seconds):
        """Returns a random duration between half of `seconds` and all of it."""
        return seconds * (1 + self.kernel.random.random()) / 2

    async def collective(self):
        """Waits until every rank has issued as many collectives, if the script issues any."""
        if not self._script.synchronised:
            return
        self.collectives += 1
        ranks = self.group.ranks
        await self.wait_for_all(lambda: sum(r.collectives >= self.collectives for r in ranks))

    async def wait_for_all(self, count_arrived):
        """Waits until `count_arrived` returns the number of ranks, or crashes if one is gone."""
        self.group.wake_all()
        while count_arrived() < self.world_size or self.group.is_cut:
            if self.group.broken and not self.host.cuts:
                self.logged_error = self.logged_error or (
                    PEER_ERROR if self._script.rescue else None
                )
                raise Crash("a peer is gone")
            await self.changed

    def _status(self):
        status, saver = self.rank.status(), self.saver
        if self._script.probes:  # Only a rank that gives its process id can be found stuck.
            status = dataclasses.replace(status, pid=1 + self.number)
        if not saver.may_stage:
            return status
        return dataclasses.replace(status, may_stage=True, not_in_memory=saver.not_in_memory)

    async def _join(self):
        rank, io = self.rank, self._io
        hello = Hello(messages.VERSION, self.number, self.token)
        self.link = SidecarConnection(
            self, self.pod, hello, self._status, io.on_orders, io.on_refusal
        )
        await self._thread.pass_start_barrier()
        self.has_begun = True
        if self._script.frequent and self.saver.may_stage:
            rank.offer_frequent_saves()
        rank.rescue.is_supported = self._script.rescue and self.saver.may_stage
        if resume := rank.orders.resume:
            with rank.activity("restore"), io.stall():
                await self._load(resume)
        else:
            self._world.publish("loaded", self, None, None)
        if rank.end:
            rank.mark_done()

    async def _load(self, resume):
        source = self.saver.holding(resume.name)
        await sleep(self._about(self._script.save_seconds))
        file = shard_name(self.number % resume.world_size)
        data = source.folders.get(resume.name, {}).get(file)
        self._world.publish("loaded", self, resume.name, data)
        if data is None or not data.replace(b" ", b"").isdigit():
            raise Crash("the checkpoint does not load")
        self.weights = int(data.split()[2])

    async def _advance(self):
        self.link.send_status(PROGRESS_SECONDS)
        self._step_is_unannounced = True
        if not self.rank.count_plain_step():
            await self._thread.end_step()
        self.announce_step(None)

    def announce_step(self, save):
        """Shows the checkers the step just counted and its save, unless they have seen the step."""
        if self._step_is_unannounced:
            self._step_is_unannounced = False
            self._world.publish("stepped", self, self.rank.step, save)


class SimulatedIO:
    """The `RankIO` of a simulated rank. That interface documents the methods."""

    standalone = write_may_be_collective = False

    def __init__(self, world, trainer):
        self._world, self._trainer = world, trainer
        self._refusal = None

    def on_orders(self, orders):
        self._trainer.rank.apply_orders(orders)
        self._trainer.rescuer.write_if_ordered()
        self._trainer.changed.set()

    def on_refusal(self, refusal):
        self._refusal = refusal
        self._trainer.changed.set()

    async def wait_until(self, condition, *, for_round):
        trainer, rank = self._trainer, self._trainer.rank
        if for_round and rank.fenced:
            self._world.publish("fenced", trainer, rank.step, rank.orders.open_round)
        trainer.link.send_status()
        while not (self._refusal or condition()):
            await trainer.changed
        trainer.link.send_status(PROGRESS_SECONDS)
        if self._refusal:
            raise UsageError(self._refusal)

    async def wait_while_connected(self, condition, seconds=math.inf):
        trainer, began = self._trainer, self._world.kernel.now
        is_midpoint = seconds < math.inf
        with trainer.at("midpoint") if is_midpoint else contextlib.nullcontext():
            while trainer.link.peer and not condition() and self.monotonic() < began + seconds:
                self._world.publish("held_up", trainer, self.monotonic() - began)
                await sleep(0.05 if is_midpoint else 0.25)

    def monotonic(self):
        return self._world.kernel.now

    def send_status(self):
        self._trainer.link.send_status()

    async def sleep(self, seconds):
        await sleep(seconds)
        self._trainer.link.send_status(PROGRESS_SECONDS)

    async def warn(self, message):
        pass

    @contextlib.contextmanager
    def stall(self):
        # The real connection polls the status. The model's is told when the activity changes.
        self._trainer.link.send_status(PROGRESS_SECONDS)
        yield
        self._trainer.link.send_status(PROGRESS_SECONDS)

    async def before_save(self, save, request):
        self._trainer.announce_step(save)

    async def check_frequent_save(self, *, is_settled):
        trainer = self._trainer
        trainer.announce_step(None)
        skip = trainer.saver.check_frequent_save(trainer.saving or not is_settled)
        if self._world.scenario.saves_alone:
            return skip
        answers = trainer.group.skips[trainer.rank.step]
        answers.append(skip)
        await trainer.wait_for_all(lambda: len(answers))
        return skip or (Skip() if any(answers) else None)

    async def keep_boundary(self, blank):
        await self._trainer.rescuer.keep_boundary(blank)

    async def start_write(self, blank):
        trainer, save = self._trainer, blank.save
        name = checkpoint_name(trainer.token, save)
        self._world.publish("saving", trainer, save, name, blank.only_if_best)
        trainer.saving, data = True, shard(trainer.number, save.step, trainer.weights)
        target = trainer.saver.place(save, name)
        if self._world.scenario.background and not save.blocking:
            trainer.spawn(self._write(target, name, blank, data))
            return
        if not (save.frequent and self._world.scenario.saves_alone):
            await trainer.collective()
        with trainer.at("frequent") if save.frequent else contextlib.nullcontext():
            await self._write(target, name, blank, data)

    async def _write(self, target, name, blank, data):
        trainer = self._trainer
        trainer.rank.end_save(await trainer.saver.write(target, name, blank, data))
        trainer.saving = False
        trainer.changed.set()
        trainer.link.send_status()

    def supersede_write(self):
        self._trainer.saver.superseded = True

    async def finish_write(self):
        while self._trainer.saving:
            await self._trainer.changed

    async def after_save(self, save):
        pass
