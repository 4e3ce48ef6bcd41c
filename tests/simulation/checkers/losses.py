"""Checks that no steps are lost which the job could have kept."""

import collections
import itertools
import math
from dataclasses import dataclass

from tests.simulation.checkers.base import Checker
from tests.simulation.checkers.rounds import NoticeLosesNoStep, seconds_to_save
from tests.simulation.scenario import STEP_TIMEOUT_SECONDS

# The operator may act on a node's silence this long after the node is back.
SILENCE_SECONDS = 20.0
# After a fault has healed: for a sidecar to reconnect, and for the pause between two tries.
RECOVERY_SECONDS = 8.0
CLOCK_SECONDS = 0.5


@dataclass
class Promise:
    """The step that was complete when a pod had its notice."""

    pod: object
    step: int
    given: float


class NothingHeldIsLost(Checker):
    """Checks guarantee 8: steps are lost only when no process and no storage still holds them.

    An attempt's ranks hold their steps while all of them are alive. The storage holds a save once
    every rank's share is there, whether or not it was committed. Faults may take either away, and
    the product may not.
    """

    def __init__(self, world):
        super().__init__(world)
        self._broken = set()
        """The tokens of attempts that a fault has taken a rank from, or the store."""
        self._only_reset = set()
        """Those of them that have lost nothing but the store's contents, and may train on."""
        self._paused = collections.Counter()
        self._deadlines = collections.defaultdict(list)
        self._silent_until = collections.defaultdict(float)
        self._faulty_until = 0.0
        self._promises = []
        self._resumes, self._last_saves, self._timed = {}, {}, set()

    def _steps_in_ranks(self, run):
        """Returns each rank's count, or nothing if the attempt can no longer make a save."""
        if run is None or run.attempt.token in self._broken:
            return []
        steps = [trainer.rank.step for trainer in run.trainers if trainer.alive]
        return steps if len(steps) == run.attempt.world_size else []

    def _stored(self):
        """Returns the whole saves, but for those that were to be kept only if they are the best."""
        checkpoints = self.facts.checkpoints.values()
        return [c for c in checkpoints if c.whole and (c.marked_at or not c.only_if_best)]

    def _stored_step(self):
        """Returns the step of the newest save that is whole in the storage, or protected."""
        saves = filter(None, [*self._stored(), self.facts.protected])
        return max((checkpoint.save.step for checkpoint in saves), default=0)

    def _damaged_steps(self):
        """Returns the steps of damaged checkpoints, which look sound until they are read again."""
        return [each.save.step for each in self.facts.checkpoints.values() if each.damaged_at]

    def on_fault(self, name, _phase, pod, seconds):
        if name not in NoticeLosesNoStep.HARMLESS:
            self._faulty_until = max(self._faulty_until, self.now + seconds)
        if self.is_silence(name):
            until = self.now + seconds + SILENCE_SECONDS
            self._silent_until[pod.uid] = max(self._silent_until[pod.uid], until)
        elif name == "forced_deletion":
            self._deadlines[pod.uid].append(self.now)

    def on_save_failed(self, _trainer, _name):
        self._faulty_until = max(self._faulty_until, self.now)

    def on_storage_recovered(self):
        self._faulty_until = max(self._faulty_until, self.now)

    def on_rank_killed(self, trainer):
        self._broken.add(trainer.token)

    def on_hung(self, trainer):
        self._broken.add(trainer.token)

    def on_rank_paused(self, trainer, seconds):
        """Counts pauses that add up to the step timeout as a hang."""
        self._paused[trainer.token] += seconds
        if self._paused[trainer.token] > STEP_TIMEOUT_SECONDS - 5:
            self._broken.add(trainer.token)

    def on_damaged(self, _name, _how):
        self._promises.clear()

    def on_store_reset(self, _values):
        """Excuses all attempts, since without their records ranks cannot agree on a sync step."""
        self._only_reset |= self.facts.runs.keys() - self._broken
        self._broken.update(self.facts.runs)

    # An attempt is not ended while its ranks hold steps that the storage does not.

    def on_attempt(self, _before, attempt):
        if attempt.stage != "running":
            self._require_saved(self.facts.runs.get(attempt.token), "the operator ends it")

    def on_attempt_ended(self, end):
        run = self.facts.current
        if run and run.attempt.number == end.attempt:
            self._require_saved(run, f"it is ended as {end.cause} ({end.message})")

    def on_exiting(self, trainer, code):
        self._require_saved(self.facts.runs[trainer.token], f"{trainer} exits with code {code}")

    def _require_saved(self, run, ending):
        if not (steps := self._steps_in_ranks(run)):
            return
        self._broken.add(run.attempt.token)
        if any(map(self._is_as_good_as_gone, run.attempt.members)):
            return
        stored = self._stored_step()
        if min(steps) > stored and min(steps) not in self._damaged_steps():
            self.fail(
                f"all ranks of attempt {run.attempt.number} hold step {min(steps)} and the storage "
                f"step {stored}, and yet {ending}"
            )
        self.world.publish("ended_with_all_saved", run.attempt.number)

    def _is_as_good_as_gone(self, uid):
        """Returns whether the pod's deadline has come, or its node looks dead."""
        overdue = min(self._deadlines[uid], default=math.inf) <= self.now + CLOCK_SECONDS
        return overdue or self.now < self._silent_until[uid]

    # A notice that leaves time after the last fault has healed loses nothing.

    def on_noticed(self, pod, lead_seconds):
        self._deadlines[pod.uid].append(self.now + lead_seconds)
        run = self.facts.current
        if (steps := self._steps_in_ranks(run)) and pod.uid in run.attempt.members:
            self._promises.append(Promise(pod, min(steps), self.now))

    def on_withdrawn(self, pod):
        self._promises = [promise for promise in self._promises if promise.pod is not pod]

    def on_loaded(self, trainer, name, _data):
        self._promises.clear()
        self._resumes[trainer] = trainer.rank.step, self.now
        self._require_newest(trainer, name)

    def on_taken_away(self, _pod):
        self._require_promises_kept()

    def _require_promises_kept(self):
        if not (self._promises and (steps := self._steps_in_ranks(self.facts.current))):
            return
        if self.world.volume.condition != "quick":
            return
        needed = RECOVERY_SECONDS + seconds_to_save(self.scenario, steps)
        for promise in self._promises:
            if promise.pod.shutting_down and not promise.pod.sidecar.alive:
                continue  # that fault has not healed, as the kubelet restarts no container now
            calm = self.now - max(promise.given, self._faulty_until)
            if calm > needed and promise.step > (stored := self._stored_step()):
                self.fail(
                    f"step {promise.step} was complete at {promise.pod}'s notice, and after "
                    f"{calm:.0f} s without a fault the storage holds step {stored}"
                )

    # What the storage holds is resumed, and is not deleted before that.

    def _require_newest(self, trainer, name):
        run = self.facts.runs[trainer.token]
        if run is not self.facts.current:
            return
        loaded = self.facts.checkpoints.get(name)
        for other in self._stored():
            if other.save.step > (loaded.save.step if loaded else 0) and self._was_in_time(other):
                self.fail(f"{trainer} resumes {name or 'nothing'}, though {other.name} is whole")

    def _was_in_time(self, checkpoint):
        """Returns whether the save was finished before a later attempt began."""
        later = (run for run in self.facts.runs.values() if run.serial > checkpoint.age[0])
        return all(checkpoint.finished_at < run.started for run in later)

    def on_deleting(self, process, token, folder, _file):
        checkpoint, stored = self.facts.checkpoints[folder], self._stored()
        if checkpoint not in stored or not self._was_in_time(checkpoint):
            return
        held = [other.save.step for other in stored if other is not checkpoint]
        held += self._damaged_steps()
        if (protected := self.facts.protected) and protected.age > checkpoint.age:
            held.append(protected.save.step)
        held.append(min(self._steps_in_ranks(self.facts.current), default=0))
        if token == checkpoint.token and token in self._only_reset and not checkpoint.marked_at:
            run = self.facts.runs[token]  # it gives up a save of its own, whose commit has failed
            steps = [trainer.rank.step for trainer in run.trainers if trainer.alive]
            held.append(min(steps) if len(steps) == run.attempt.world_size else 0)
        if checkpoint.save.step > max(held):
            self.fail(f"{process} deletes {folder}, and nothing else holds its steps")

    # Timed saves go on, whatever else is away.

    def on_saving(self, trainer, save, _name, _only_if_best):
        """Notes when a rank has surely been given its interval for saving without a round."""
        if save.frequent:
            return
        self._last_saves[trainer] = save.step
        step, time = self._resumes[trainer]
        timed = save.reason == "periodic" and save.step % (self.scenario.every_steps or math.inf)
        if timed and save.step >= step + 4 and self.now > time + 5 and not self._faulty_until:
            self._timed.add(trainer)

    def on_stepped(self, trainer, step, save):
        self._require_promises_kept()
        script = self.scenario
        if save or trainer not in self._timed or script.storage != "quick":
            return
        commits = (each for each in self.facts.checkpoints.values() if each.marked_at)
        longest_save = max((each.marked_at - each.begun_at for each in commits), default=0)
        # One and a half intervals of the quickest steps, and what a round may add to that.
        seconds = 1.5 * (script.every_seconds + longest_save) + 2
        most = math.ceil(seconds / (script.step_seconds / 2)) + 3
        if step - self._last_saves[trainer] > most:
            self.fail(
                f"{trainer} is at step {step} and last saved step {self._last_saves[trainer]}, "
                f"though it is to save every {script.every}"
            )


class LostStepsAreCounted(Checker):
    """Checks that a finished job's status counts as lost the steps that were trained again.

    The step that each attempt reached is taken from the status, as the reports may lag behind the
    ranks. The status does not count what damaged storage or a reset of the store has cost.
    """

    def __init__(self, world):
        super().__init__(world)
        self._resumed = {}
        """The step at which each attempt that passed its start barrier began, by its number."""

    def on_rounds(self, _before, rounds):
        run = self.facts.runs[rounds.token]
        if rounds.gate == "open" and run.state:
            self._resumed[run.attempt.number] = run.state.resume.step if run.state.resume else 0

    def on_status(self, _before, status):
        excuses = {"damage", "store_wipe", "store_restore"}
        if status.phase != "Succeeded" or excuses.intersection(self.facts.faults):
            return
        reached = {end.attempt: end.step for end in status.history}
        pairs = itertools.pairwise(sorted(self._resumed.items()))
        lost = sum(max(reached[number] - step, 0) for (number, _), (_, step) in pairs)
        if status.totals.steps_lost != lost:
            self.fail(f"{lost} steps were lost, and the status counts {status.totals.steps_lost}")
        if status.totals.steps_unprotected:
            self.world.publish("checked", "jobs that lost a protected save, and counted its steps")
