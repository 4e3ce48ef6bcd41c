"""Checks what is saved, kept and resumed."""

import math

from laststep_sidecar.storage import manifest as layout
from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.scenario import JOB, shard, shard_name, undisturbed


class OneStep(Checker):
    """Checks guarantee 1: a checkpoint holds every rank at the same step."""

    def __init__(self, world):
        super().__init__(world)
        self._saves, self._passed, self._decided = {}, {}, set()

    def on_saving(self, trainer, save, _name, _only_if_best):
        first = self._saves.setdefault((trainer.token, save.ordinal), save)
        if save != first:
            self.fail(f"{trainer} makes {save}, where another rank made {first}")

    def on_rounds(self, _before, rounds):
        for decision in rounds.decisions:
            if (rounds.token, decision.step, decision.round) not in self._decided:
                self._decided |= {(rounds.token, decision.step, decision.round)}
                if decision.saves:
                    self._decided |= {(rounds.token, decision.step)}
                if self._passed.get(rounds.token, 0) >= decision.step:
                    self.fail(f"a rank is already past {decision}")

    def on_stepped(self, trainer, step, save):
        self._passed[trainer.token] = max(step, self._passed.get(trainer.token, 0))
        if save is None and (trainer.token, step) in self._decided:
            self.fail(f"{trainer} passed the sync step {step} without saving")

    def on_recorded(self, checkpoint):
        files, step = self.world.volume.folders.get(checkpoint.name, {}), checkpoint.save.step
        for rank in range(checkpoint.world_size):
            if (held := files.get(shard_name(rank))) != shard(rank, step, undisturbed(step)):
                self.fail(f"{checkpoint.name} is committed, and rank {rank}'s file holds {held}")


class CommittedMeansWhole(Checker):
    """Checks guarantee 2: only a committed checkpoint is resumed.

    No checkpoint may be deleted before a newer one is committed and checksummed.
    """

    def __init__(self, world):
        super().__init__(world)
        self._resumed, self._unmarked = {}, {}

    def on_marked(self, checkpoint):
        if not checkpoint.recorded:
            self.fail(f"{checkpoint.name} is marked, and was never recorded")

    def on_writing(self, process, _token, folder, file, _data):
        if file == layout.DAMAGED and self.facts.checkpoints[folder].usable:
            self.fail(f"{process} sets {folder} aside, which is sound")

    def on_deleting(self, process, _token, folder, file):
        checkpoint = self.facts.checkpoints[folder]
        if file != layout.MARKER and layout.MARKER in self.world.volume.folders[folder]:
            self.fail(f"{process} deletes {file} of {folder}, which is still marked")
        if self.in_store(keys.COMMITS + folder) and not checkpoint.dropped:
            self.fail(f"{process} deletes from {folder}, which is still recorded")
        successors = (each for each in self.facts.checkpoints.values() if each.age > checkpoint.age)
        if checkpoint.usable and not any(s.marked_at and s.checksummed for s in successors):
            self.fail(f"{process} deletes {folder}, which has no checksummed successor")

    def on_loaded(self, trainer, name, _data):
        run = self.facts.runs[trainer.token]
        if self._resumed.setdefault(trainer.token, name) != name:
            self.fail(f"{trainer} resumes {name}, and another {self._resumed[trainer.token]}")
        if run is not self.facts.current:
            return
        loaded = self.facts.checkpoints.get(name)
        if loaded and loaded.marked_at is None:
            self.fail(f"{trainer} resumes {name}, which is not committed")
        if loaded and (loaded.damaged_at or math.inf) < run.started:
            self.fail(f"{trainer} resumes {name}, which was damaged before the attempt began")
        for other in self.facts.checkpoints.values():
            if other.token == trainer.token or (loaded and other.age <= loaded.age):
                continue
            marked = (other.marked_at or math.inf) < run.started
            recorded = other.name in self._unmarked.get(trainer.token, ())
            sound = other.damaged_at is None and not other.deleted
            if (marked and not loaded) or ((marked or recorded) and sound):
                self.fail(f"{trainer} resumes {name or 'nothing'}, not {other.name}")

    def on_attempt(self, _before, attempt):
        if attempt.token not in self._unmarked:
            names = self.facts.checkpoints
            self._unmarked[attempt.token] = [n for n in names if self.in_store(keys.COMMITS + n)]

    def on_store_reset(self, _values):
        self._unmarked = dict.fromkeys(self._unmarked, ())


class SameResult(Checker):
    """Checks guarantee 4: the job ends bit for bit as if undisturbed, and at the same step."""

    def on_exported(self, trainer, step, weights):
        script = self.scenario
        if weights != undisturbed(step):
            self.fail(f"{trainer} has other weights at step {step} than a calm run")
        least = script.steps if script.stop_at is None else min(script.stop_at + 2, script.steps)
        if not least <= step <= (least if script.synchronised else script.steps):
            self.fail(f"{trainer} ends at step {step}, not {least}")


class OnlyTheCurrentAttemptWrites(Checker):
    """Checks guarantee 5: a process of an old attempt cannot commit, overwrite or delete."""

    HISTORY = tuple(
        JOB.prefix + n
        for n in (keys.COMMITS, keys.CHECKPOINT_STATE, keys.ROUNDS, keys.SAVE_METRICS)
    )

    def on_stored(self, process, token, changes):
        for key in changes:
            if key.startswith(self.HISTORY):
                if self.in_store(keys.TOKEN) != token.encode():
                    self.fail(f"{process} writes {key} without the token")
                if token != self.facts.current.attempt.token:
                    self.fail(f"{process} writes {key} after a later attempt has begun")

    def on_writing(self, process, _token, folder, file, data):
        checkpoint = self.facts.checkpoints.get(folder)
        files = self.world.volume.folders.get(folder, {})
        held = files.get(file, data)
        if file == layout.MANIFEST and layout.copy_name(layout.checksum_of(held)) in files:
            return  # an adopted save keeps a copy, for its old coordinator's late manifest
        if held != data and checkpoint and checkpoint.recorded and not checkpoint.damaged_at:
            self.fail(f"{process} overwrites {file} of the committed {folder}")

    def on_deleting(self, process, token, folder, _file):
        """Fails if an old attempt deletes files, unless it began to while it held the token."""
        checkpoint, current = self.facts.checkpoints[folder], self.facts.current.attempt.token
        begun = checkpoint.dropped or checkpoint.deleted
        if token != current and (checkpoint.token == current or (checkpoint.usable and not begun)):
            self.fail(f"{process}, of an old attempt, deletes from {folder}")


class TalliedOnce(Checker):
    """Checks that each save is counted in the metrics once, as a success or as a failure.

    A save that is adopted, by a later attempt or after a reset of the store, is not counted, since
    nobody has timed it.
    """

    def __init__(self, world):
        super().__init__(world)
        self._tallied = set()
        self._begun_before_a_reset = set()

    def on_store_reset(self, _values):
        self._tallied.clear()  # the tally went back with the rest
        self._begun_before_a_reset = set(self.facts.checkpoints)

    def on_stored(self, _process, token, changes):
        """Checks a transaction against `facts` as they were before that transaction."""
        tallies = JOB.prefix + keys.SAVE_METRICS in changes
        for key, value in changes.items():
            checkpoint = self.facts.checkpoints.get(key.removeprefix(JOB.prefix + keys.COMMITS))
            is_new = checkpoint and value and not checkpoint.recorded
            is_own = is_new and checkpoint.token == token
            if is_own and not tallies and checkpoint.name not in self._begun_before_a_reset:
                self.fail(f"{checkpoint.name} is committed without being tallied")
        if tallies:
            save = token, self.facts.records[keys.CHECKPOINT_STATE].settled
            if save in self._tallied:
                self.fail(f"save {save[1]} of the attempt is tallied twice")
            self._tallied.add(save)

    def on_tally(self, before, save_metrics):
        if (added := _saves_in(save_metrics) - _saves_in(before)) != 1:
            self.fail(f"one save changed the tally by {added}")


def _saves_in(save_metrics):
    if save_metrics is None:
        return 0
    return save_metrics.failed_saves + sum(
        sum(each.counts) for each in save_metrics.save_seconds.values()
    )
