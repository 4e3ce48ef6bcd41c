"""Checks when sync rounds are held, and that a notice's save is committed in time."""

import math

from laststep_sidecar.worker.uploads.queue import QUICK_SECONDS
from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.scenario import AMPLE_SHARDS, JOB

PROTOCOL_SECONDS = 3.0


def seconds_to_save(script, steps):
    """Returns the time that a notice must leave to ranks that have completed these steps."""
    drift = 0 if script.synchronised else max(steps) - min(steps)
    needed = (2 + drift) * (script.step_seconds + script.whole_save_seconds)
    saves_of_its_own = script.every_steps or script.manual_saves or script.every != "never"
    return needed + (script.whole_save_seconds if saves_of_its_own else 0) + PROTOCOL_SECONDS


class NoticeLosesNoStep(Checker):
    """Checks guarantee 3: a notice loses no step if it leaves time for two steps and the saves.

    The promise is made to a job that is training, and holds while nothing else goes wrong. Where
    ranks do not synchronise, the slowest also needs the time to catch up with the fastest. If
    the storage is throttled or off, the promise needs a member without a notice to hold a copy.
    """

    AFTERMATH_SECONDS = 10.0
    HARMLESS = ("notice", "repeated_notice", "notice_on_all_nodes", "late_replacement")
    HARMLESS += ("eviction", "sigterm", "shutdown", "hint", "notice_in_restart")

    def __init__(self, world):
        super().__init__(world)
        self._calm_from, self._promises = 0.0, []
        self._noticed = set()

    def _void_promises(self, seconds):
        self._calm_from = max(self._calm_from, self.now + seconds + self.AFTERMATH_SECONDS)
        self._promises.clear()

    def on_fault(self, name, _phase, _pod, seconds):
        if name not in self.HARMLESS:
            self._void_promises(seconds)

    def on_save_failed(self, _trainer, _name):
        self._void_promises(0)

    def on_hung(self, _trainer):
        self._void_promises(60)

    def on_noticed(self, pod, lead_seconds):
        run, script = self.facts.current, self.scenario
        self._noticed.add(pod.uid)
        if script.storage != "quick" and not self._has_peer(run):
            self._promises.clear()
            return
        if run is None or self.now < self._calm_from or pod.uid not in run.attempt.members:
            return
        steps = [trainer.rank.step for trainer in run.trainers if trainer.alive]
        if len(steps) < run.attempt.world_size:
            return
        needed = seconds_to_save(script, steps)
        if script.storage != "quick":
            # A rank may be waiting that long for an earlier save, and so may the coordinator.
            needed += QUICK_SECONDS + PROTOCOL_SECONDS
        if lead_seconds >= needed:
            promise = pod, min(steps)
            self._promises.append(promise)
            self.world.publish("promised", *promise)
            # The notice could as well have been no longer than that.
            self.world.kernel.after(needed, lambda: self._settle(promise))

    def _has_peer(self, run):
        script = self.scenario
        has_room = script.peer_copies and script.memory_shards == AMPLE_SHARDS
        return has_room and run and not self._noticed.issuperset(run.attempt.members)

    def on_saving(self, _trainer, save, _name, _only_if_best):
        if save.end and self.scenario.storage != "quick":  # the final save has to be durable
            self._void_promises(60)

    def on_taken_away(self, _pod):
        self._void_promises(0)

    def on_attempt_ended(self, _end):
        for promise in list(self._promises):
            self._settle(promise)

    def _settle(self, promise):
        if promise not in self._promises:
            return
        self._promises.remove(promise)
        pod, step = promise
        checkpoints = self.facts.checkpoints.values()
        saved = (each.save.step for each in checkpoints if each.marked_at or each.protected)
        if step > (newest := max(saved, default=0)):
            self.fail(f"step {step} was complete at {pod}'s notice, and {newest} is the last saved")
        self.world.publish("promise_kept", pod, step)
        if (condition := self.world.volume.condition) != "quick":
            self.world.publish("checked", f"notices that lost no step with the storage {condition}")


class HandoverLosesNoStep(Checker):
    """Checks that the steps trained during a handover are kept, if nothing else goes wrong."""

    def __init__(self, world):
        super().__init__(world)
        self._shortest_lead = math.inf

    def on_noticed(self, _pod, lead_seconds):
        self._shortest_lead = min(self._shortest_lead, lead_seconds)

    def on_attempt_ended(self, end):
        script = self.scenario
        needed = 3 * (script.step_seconds + script.whole_save_seconds) + PROTOCOL_SECONDS
        calm = set(self.facts.faults) <= {"late_replacement"} and script.synchronised
        if calm and script.storage == "quick" and self._shortest_lead >= needed and end.steps_lost:
            self.fail(f"attempt {end.attempt} loses {end.steps_lost} steps: {end.message}")


class OrderlyRounds(Checker):
    """Checks that aborted rounds back off and keep their requests, and that none opens in vain."""

    LAG_SECONDS = 3.0

    def __init__(self, world):
        super().__init__(world)
        self._lapsed, self._aborted = {}, {}

    def on_stored(self, _process, _token, changes):
        for key, value in changes.items():
            if key.startswith(JOB.prefix + keys.ALIVE):
                self._lapsed[key.rpartition("/")[2]] = math.inf if value else self.now

    def on_rounds(self, before, rounds):
        if not before or before.token != rounds.token:
            return
        if before.open and not rounds.open and rounds.decisions[-1:] == before.decisions[-1:]:
            self._aborted[rounds.token] = self.now
            answers = {(each.answered, each.saved_for_sigterm) for each in (rounds, before)}
            if len(answers) > 1:
                self.fail("an aborted round has answered requests")
        elif rounds.open and not before.open and set(self.facts.faults) <= {"sidecar_kill", "hint"}:
            if self.now - self._aborted.get(rounds.token, -math.inf) < 0.9:
                self.fail("a round opens at once after an aborted one")
            members = self.facts.runs[rounds.token].attempt.members
            lapsed = min(self._lapsed.get(uid, math.inf) for uid in members)
            if self.scenario.stop_at is None and self.now - lapsed > self.LAG_SECONDS:
                self.fail("a round that is not urgent opens while a lease has lapsed")
