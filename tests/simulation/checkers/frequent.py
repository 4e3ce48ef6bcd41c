"""Checks what frequent saves protect, and that they put no load on the store or the storage."""

import json
import math

from laststep_sidecar.coordinator.rounds import EARLY_ROUNDS, RESCHEDULE_SECONDS
from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.checkers.rounds import NoticeLosesNoStep
from tests.simulation.pod_folders import save_of
from tests.simulation.scenario import AMPLE_SHARDS, JOB
from tests.simulation.sidecar import REPORT_SECONDS


class NodeLossCostsFewSteps(Checker):
    """Checks at every moment how many steps the loss of any one node would cost.

    At an interval of `n` steps that is at most `n + ceil(n / 2)`, and no deletion ever raises it.
    A regular save stands in for the frequent ones that are due while it is written. No rank waits
    for its copy, so the steps until the next frequent save are added.

    It holds for ranks that synchronise, whose pods have room, and whose copies end within a rank's
    patience. A notice stops the frequent saves, but must not take away what they have protected.
    """

    KILLS = ("node_kill", "two_node_kill", "node_and_holder_kill", "rank_kill")
    LONGEST_SAVE_SECONDS = 0.5

    def __init__(self, world):
        super().__init__(world)
        script = self.scenario
        self._applies = (
            script.frequent
            and script.synchronised
            and script.memory_shards == AMPLE_SHARDS
            and script.save_seconds <= self.LONGEST_SAVE_SECONDS
        )
        self._noticed, self._first_steps, self._decisions = set(), {}, {}

    def on_fault(self, name, _phase, _pod, _seconds):
        self._applies &= name in (*self.KILLS, *NoticeLosesNoStep.HARMLESS)

    def on_noticed(self, pod, _lead_seconds):
        self._noticed.add(pod)

    def on_rounds(self, _before, rounds):
        self._decisions |= {(rounds.token, each.round): each for each in rounds.decisions}

    def on_saving(self, trainer, save, _name, _only_if_best):
        if save.frequent:
            self._first_steps.setdefault(trainer.token, save.step)

    def _members(self):
        """Returns the pods of an attempt that has made a frequent save and has lost no rank."""
        run = self.facts.current
        if not (self._applies and run and run.attempt.token in self._first_steps):
            return set()
        return {each.pod for each in run.trainers} if all(t.alive for t in run.trainers) else set()

    def _step_without(self, lost, ignored=None):
        """Returns the step of the attempt's newest save that would outlast the pod `lost`."""
        token = self.facts.current.attempt.token
        saves = (c for c in reversed(self.facts.checkpoints.values()) if c.token == token)
        kept = (
            each.save.step
            for each in saves
            if (each.marked_at or not each.only_if_best)
            and self.facts.is_held(each, lambda pod: pod is not lost and not pod.over, ignored)
        )
        return next(kept, 0)

    def on_dropping(self, pod, volume, folder):
        members = self._members()
        noticed = members & self._noticed
        if (
            len(noticed) > 1
            or not members
            or not self.facts.checkpoints[save_of(folder)].save.frequent
        ):
            return
        for lost in sorted(noticed or members, key=str):
            after = self._step_without(lost, (volume, folder))
            if (
                after
                < self.facts.checkpoints[save_of(folder)].save.step
                == self._step_without(lost)
            ):
                self.fail(f"{pod} deletes {folder}, and without {lost} only step {after} is left")

    def on_reached(self, trainer, point):
        """Checks the step whose update begins, which from now on a rank may count as completed."""
        members, token, step = self._members(), trainer.token, trainer.rank.step + 1
        if point != "update" or trainer.pod not in members or members & self._noticed:
            return
        if token != self.facts.current.attempt.token:
            return
        kept = min(self._step_without(lost) for lost in members)
        # Before the first frequent save, the count runs from where one would have been.
        first = self._first_steps[token]
        decided = [each for (of, _), each in self._decisions.items() if of == token]
        earlier = [each for each in decided if each.step <= max(kept, first)]
        later = [each for each in decided if max(kept, first) < each.step < step]
        interval = max(each.frequent_steps or math.inf for each in (*earlier[-1:], *later))
        if interval == math.inf:
            return
        kept = max(kept, first - interval)
        regular = sum(
            each.token == token and not each.save.frequent and each.save.step >= kept
            for each in self.facts.checkpoints.values()
        )
        script = self.scenario
        writing_steps = script.background * int(script.save_seconds / (script.step_seconds / 2))
        most = interval + math.ceil(interval / 2) + regular * (interval + writing_steps)
        if step - kept > most:
            self.fail(f"at step {step} and an interval of {interval}, a loss would leave {kept}")
        if interval == 1 and not regular:
            self.world.publish("checked", f"steps at an interval of 1 with {step - kept} at risk")


class FrequentSavesAreSilent(Checker):
    """Checks that a running attempt's frequent saves cause no write to the store or the storage.

    Only the interval takes a sync round, and that seldom.
    """

    PROGRESS = ("step", "step_seconds", "activities", "beat", "waiting", "saves_begun", "frequent")

    def __init__(self, world):
        super().__init__(world)
        self._names, self._reports, self._idle_rounds = {}, {}, {}

    def on_saving(self, trainer, save, name, _only_if_best):
        if save.frequent:
            self._names.setdefault(trainer.token, set()).add(name)

    def _running(self, process):
        """Returns the frequent saves of the attempt that a sidecar takes to be running."""
        worker = self._names and hasattr(process, "core") and process.core.worker
        is_running = worker and worker.attempt and not worker.is_over
        return self._names.get(worker.attempt.token, ()) if is_running else ()

    def on_writing(self, process, _token, folder, _file, _data):
        # An upload that began in the next attempt goes on after a restore of the store.
        if folder in self._running(process) and "store_restore" not in self.facts.faults:
            self.fail(f"{process} uploads {folder}")

    def on_stored(self, process, _token, changes):
        if self.facts.faults or not (names := self._running(process)):
            return
        for key, value in changes.items():
            if value and any(name.encode() in value for name in names):
                self.fail(f"{process} writes the name of a frequent save to {key}")
            if key.startswith(JOB.prefix + keys.REPORTS):
                news = {k: v for k, v in json.loads(value).items() if k not in self.PROGRESS}
                known, time = self._reports.get(key, (None, 0))
                if news == known and self.now - time < REPORT_SECONDS / 2:
                    self.fail(f"{process} writes its report early, with nothing but progress")
                self._reports[key] = news, self.now

    def on_rounds(self, _before, rounds):
        if self.scenario.frequent and not self.facts.faults:
            self._idle_rounds |= {each.round: each for each in rounds.decisions if not each.saves}
            if len(self._idle_rounds) > EARLY_ROUNDS + self.now / RESCHEDULE_SECONDS:
                self.fail(f"{len(self._idle_rounds)} sync rounds have only changed an interval")
