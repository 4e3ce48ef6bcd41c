"""Checks what the survivors of a fault save, and what the next attempt makes of it."""

import collections

from laststep_operator.plan.attempt.rescue import OFFER_SECONDS
from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.rescue_faults import ECC_ERROR, SINGLE_LOSSES
from tests.simulation.rescuer import RECORD_SECONDS
from tests.simulation.scenario import AMPLE_SHARDS


def seconds_to_rescue(script):
    """Returns how long an undisturbed rescue may take, with a writer of two shares."""
    return script.rescue * (OFFER_SECONDS + 2 * script.save_seconds + 1)


class RescueIsOfOneBoundary(Checker):
    """Checks that a resumed rescue is of a step that every rank finished, and passes over no best.

    `OneStep` compares each rank's file with the weights of a calm run.
    """

    def __init__(self, world):
        super().__init__(world)
        self._kept = collections.defaultdict(set)

    def on_kept(self, trainer, step):
        self._kept[trainer.token, step].add(trainer.number)

    def on_rescuing(self, trainer, save, name):
        if len(ranks := self._kept[trainer.token, save.step]) < trainer.world_size:
            self.fail(f"{trainer} writes {name}, and only the ranks {ranks} have finished it")
        script, state = self.scenario, self.facts.runs[trainer.token].state
        first = state.resume.step if state.resume else 0
        settled = {
            each.save.step
            for each in self.facts.checkpoints.values()
            if each.token == trainer.token and each.save.ordinal < state.settled
        }
        # The library keeps no boundaries for a script that saves after `job.advance()`.
        last = save.step - script.saves_between_steps
        for step in script.manual_saves if script.only_if_best else ():
            if first < step + 1 <= last and step + 1 not in settled:
                self.fail(f"{trainer} writes {name}, and the save of step {step + 1} may be best")

    def on_dropping(self, pod, _volume, folder):
        rescued, attempt = self.facts.checkpoints.get(folder), self.facts.records[keys.ATTEMPT]
        is_running = attempt and rescued and attempt.token == rescued.token
        if is_running and rescued.save.rescued and attempt.stage != "ended":
            self.fail(f"{pod} deletes {folder} before its attempt has ended")

    def on_loaded(self, trainer, name, _data):
        if (loaded := self.facts.checkpoints.get(name)) and loaded.save.rescued:
            self.world.publish("checked", "ranks that resumed a rescue")
            if trainer.world_size != loaded.world_size:
                self.world.publish("checked", "ranks that resumed a rescue at another size")


class OneFaultLosesNoStep(Checker):
    """Checks that a job which is prepared for a rescue loses no finished step to a single fault.

    A step is finished once every rank has kept its boundary, and the records have had time to
    arrive. The first boundary of an attempt is too early, and a `job.save` may hold a rescue back.
    """

    def __init__(self, world):
        super().__init__(world)
        self._kept, self._promised = collections.defaultdict(list), None

    def on_kept(self, trainer, step):
        self._kept[trainer].append((step, self.now))

    def on_fault(self, name, _phase, _pod, _seconds):
        script, run, self._promised = self.scenario, self.facts.current, None
        is_fit = script.rescue and script.synchronised and script.memory_shards == AMPLE_SHARDS
        if self.facts.faults or name not in SINGLE_LOSSES or not (is_fit and run and run.trainers):
            return
        finished = min(
            max((s for s, at in self._kept[each] if at < self.now - RECORD_SECONDS), default=0)
            for each in run.trainers
        )
        is_held_back = script.only_if_best and any(s < finished for s in script.manual_saves)
        if finished >= 3 and not is_held_back and not any(t.rank.end for t in run.trainers):
            self._promised = finished

    def on_loaded(self, trainer, name, _data):
        if self._promised and self.facts.runs[trainer.token] is self.facts.current:
            if trainer.rank.step < self._promised:
                self.fail(f"{trainer} resumes {name}, and step {self._promised} was finished")
            self._promised = None
            self.world.publish("checked", f"faults that lost no step: {self.facts.faults[0]}")


class NoRescueAfterDeviceError(Checker):
    """Checks that no rescue is resumed whose attempt has ended with an error of a GPU."""

    def __init__(self, world):
        super().__init__(world)
        self._attempts = set()

    def on_exiting(self, trainer, _code):
        # Another fault may keep the operator from hearing of the error.
        if trainer.logged_error is ECC_ERROR and len(self.facts.faults) == 1:
            self._attempts.add(self.facts.runs[trainer.token].attempt.number)

    def on_attempt_ended(self, end):
        if end.gpu_error:
            self._attempts.add(end.attempt)
            self.world.publish("checked", "attempts that ended with an error of a GPU")
            if end.rescued_step is not None:
                self.fail(f"attempt {end.attempt} is said to be rescued, despite {end.gpu_error}")

    def on_loaded(self, trainer, name, _data):
        loaded = self.facts.checkpoints.get(name)
        if loaded and loaded.save.rescued:
            number = self.facts.runs[loaded.token].attempt.number
            if number in self._attempts:
                self.fail(f"{trainer} resumes {name}, and a GPU has failed in attempt {number}")


class RescueEnds(Checker):
    """Checks that a rescue which nothing disturbs is over in time. `Progress` covers the others."""

    def on_attempt(self, before, attempt):
        if attempt.rescue and not (before and before.rescue):
            faults, token = len(self.facts.faults), attempt.token
            seconds = seconds_to_rescue(self.scenario)
            self.world.kernel.after(seconds, lambda: faults == 1 and self._require_over(token))

    def _require_over(self, token):
        attempt = self.facts.records[keys.ATTEMPT]
        is_running = len(self.facts.faults) == 1 and attempt.token == token
        if is_running and attempt.stage == "running" and attempt.rescue.stage != "over":
            self.fail(f"the rescue is still in the stage {attempt.rescue.stage}")
