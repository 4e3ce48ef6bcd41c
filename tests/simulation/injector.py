"""Decides which faults a seed uses, and when they are injected.

Each seed draws a few kinds and uses only those, so that rare pairs meet often. Most faults wait for
a moment that matters, such as a sync round that has just opened.
"""

from laststep_sidecar.storage import manifest as layout
from laststep_store.schema import keys
from tests.simulation.faults import applies
from tests.simulation.kernel import Flag, sleep
from tests.simulation.rescue_faults import EVERY_FAULT
from tests.simulation.scenario import COPY_FAULTS, ENDINGS, HINDRANCES

PHASES = ("restart", "restore", "training", "round", "save", "transfer", "commit")
FREQUENT_PHASES = ("collective", "update", "midpoint", "frequent", "peer copy")
"""Only a job with frequent saves has these: the points of a step, and such a save and its copy."""
STEP_POINTS = ("forward", "backward", "collective", "reduced", "update", "boundary")
"""The points of a step in a job with rescues."""
RESCUE_STAGES = ("offer", "write")
ALL_PHASES = tuple(dict.fromkeys((*PHASES, *FREQUENT_PHASES, *STEP_POINTS, *RESCUE_STAGES)))

# A share of the seeds pairs a fault that endangers saves with one that needs a save.
PAIRED_SHARE = 0.4


def draw_kinds(random, allowed):
    """Returns up to four of the allowed kinds of fault."""
    kinds = random.sample(allowed, min(len(allowed), random.randint(1, 4)))
    pair = random.choice([HINDRANCES, (*COPY_FAULTS, "sidecar_kill")]), ENDINGS
    groups = [[name for name in group if name in allowed] for group in pair]
    if all(groups) and random.random() < PAIRED_SHARE:
        return [*map(random.choice, groups), *kinds[2:3]]
    return kinds


class Injector:
    """Injects a few of the named faults into a run, and reports when all have healed."""

    def __init__(self, world, names):
        self._world, self._random = world, world.random
        self._names = names
        self._awaited, self._moment = None, Flag(world.kernel)
        self._unhealed = 1
        self._arrived = None
        """The rank that has last reached the awaited point of a step."""
        world.kernel.spawn(self._run_for_rescue() if world.scenario.rescue else self._run())

    async def _run(self):
        world, random = self._world, self._random
        length = world.scenario.steps * world.scenario.step_seconds
        moments = [*PHASES, "round", "fence", "record", "upkeep"]
        await sleep(1 + random.random() * length * 0.4)
        fewest, most = 2, 6
        if world.scenario.frequent:
            # With one fault, the survivors keep their copies until the resume.
            fewest, most = 1, 4
            moments += [*FREQUENT_PHASES, "training"] * 2
            await self._wait_for("frequent", length / 2)
        if world.scenario.probes:
            fewest, most = 1, random.choice([1, 4])
        for _ in range(random.randint(fewest, most) if self._names else 0):
            await self._wait_for(random.choice(moments), random.random() * (1 + length / 2))
            await sleep(random.choice([0, 0.03, 0.15]) * random.random())
            world.kernel.spawn(self._inject(random.choice(self._names)))
            self._unhealed += 1
        self._heal()

    async def _run_for_rescue(self):
        """Aims the first fault at a point of any step, and the others at what follows."""
        world, random, script = self._world, self._random, self._world.scenario
        await self._wait_for("boundary", 60)
        await sleep(random.random() * script.steps * script.step_seconds * 0.7)
        await self._wait_for(random.choice(STEP_POINTS), 5)
        for number, name in enumerate(self._names):
            if number:
                await self._wait_for(random.choice([*RESCUE_STAGES * 3, "restart", "restore"]), 60)
                await sleep(random.choice([0, 0.15, script.save_seconds]) * random.random())
            world.kernel.spawn(self._inject(name, None if number else self._arrived))
            self._unhealed += 1
        self._heal()

    async def _wait_for(self, phase, most_seconds):
        self._awaited, self._moment = phase, Flag(self._world.kernel)
        self._world.kernel.after(most_seconds, self._moment.set)
        await self._moment

    async def _inject(self, name, target=None):
        world, random = self._world, self._random
        inject, durations = EVERY_FAULT[name]
        if pods := [pod for pod in world.api.pods if pod.running]:
            coordinators = [pod for pod in pods if pod.sidecar.core.is_coordinator]
            ends = [pod for pod in self._transfer() if pod.running]
            pod = random.choice((ends or pods) + coordinators)
            pod = target.pod if target and target.pod in pods else pod
            seconds = random.choice(durations) * random.uniform(0.7, 1.3)
            if applies(world, name, pod):
                world.publish("fault", name, self._phase(pod), pod, seconds)
                await inject(world, pod, seconds)
        self._heal()

    def _transfer(self):
        """Returns the sender and the receiver of the newest file on its way, or else nothing."""
        return next((ends for ends in self._world.transfers[::-1] if ends[1].sidecar.alive), ())

    def _heal(self):
        self._unhealed -= 1
        if not self._unhealed:
            self._world.publish("healed")

    def _phase(self, pod):
        facts = self._world.facts
        attempt, rounds = facts.records[keys.ATTEMPT], facts.records[keys.ROUNDS]
        if attempt and attempt.rescue and attempt.rescue.stage in RESCUE_STAGES:
            return attempt.rescue.stage
        if point := next((each.point for each in pod.launcher.trainers if each.point), None):
            return point
        if self._transfer():
            return "peer copy" if "frequent saves" in pod.sidecar.busy else "transfer"
        if attempt is None or attempt.stage != "running":
            return "restart"
        trainers = facts.runs[attempt.token].trainers
        if len(trainers) < attempt.world_size:
            return "restore"
        if rounds and rounds.open:
            return "round"
        if "commits" in self._world.api.pod(attempt.members[0]).sidecar.busy:
            return "commit"
        return "save" if any(trainer.saving for trainer in trainers) else "training"

    def _reach(self, phase):
        if phase == self._awaited:
            self._moment.set()

    def on_attempt(self, _before, attempt):
        if attempt.rescue and attempt.stage == "running":
            self._reach(attempt.rescue.stage)
        else:
            self._reach("restore" if attempt.stage == "running" else "restart")

    def on_rounds(self, _before, rounds):
        if rounds.open:
            self._reach("round")

    def on_fenced(self, _trainer, _step, _open_round):
        self._reach("fence")

    def on_recorded(self, _checkpoint):
        self._reach("record")

    def on_ledger(self, before, checkpoint_state):
        if before and checkpoint_state.settled > before.settled:
            self._reach("upkeep")

    def on_transferring(self, _sender, _receiver, name, _file):
        self._reach(
            "peer copy" if self._world.facts.checkpoints[name].save.frequent else "transfer"
        )

    def on_saving(self, _trainer, save, _name, _only_if_best):
        self._reach("frequent" if save.frequent else "save")

    def on_reached(self, trainer, point):
        self._arrived = trainer if point == self._awaited else self._arrived
        self._reach(point)

    def on_writing(self, _process, _token, _folder, file, _data):
        if file == layout.MANIFEST:
            self._reach("commit")
