"""Checks what is saved, kept and resumed."""

import json
import math

from laststep_sidecar.storage import manifest as layout
from laststep_store.schema import keys, record_cache
from laststep_store.schema.records import SaveMetrics
from tests.simulation.checkers.base import Checker
from tests.simulation.scenario import JOB, shard, shard_name, undisturbed


def _sound_file(trainer, checkpoint):
    """Returns what a rank must find in its file when it resumes a checkpoint."""
    step = checkpoint.save.step
    return shard(trainer.number % checkpoint.world_size, step, undisturbed(step))


class OneStep(Checker):
    """Checks guarantee 1: a checkpoint holds every rank at the same step."""

    def __init__(self, world):
        super().__init__(world)
        self._saves, self._passed, self._decided = {}, {}, set()

    def on_saving(self, trainer, save, _name, _only_if_best):
        first = self._saves.setdefault(
            (trainer.token, save.frequent and save.step, save.ordinal), save
        )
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

    def on_loaded(self, trainer, name, data):
        checkpoint = self.facts.checkpoints.get(name)
        if not checkpoint or self.facts.runs[trainer.token] is not self.facts.current:
            return
        is_sound = data == _sound_file(trainer, checkpoint)
        if checkpoint.save.step != trainer.rank.step or not (is_sound or checkpoint.damaged_at):
            self.fail(f"{trainer} resumes {name} at step {trainer.rank.step}, and loads {data}")

    def on_recorded(self, checkpoint):
        files, step = self.world.volume.folders.get(checkpoint.name, {}), checkpoint.save.step
        for rank in range(checkpoint.world_size):
            if (held := files.get(shard_name(rank))) != shard(rank, step, undisturbed(step)):
                self.fail(f"{checkpoint.name} is committed, and rank {rank}'s file holds {held}")


class CommittedMeansWhole(Checker):
    """Checks guarantee 2: only a committed checkpoint, or a save that the pods hold, is resumed.

    No checkpoint may be deleted before a newer one is committed and checksummed.
    """

    def __init__(self, world):
        super().__init__(world)
        self._resumed, self._unmarked, self._gathered = {}, {}, set()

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

    def on_ledger(self, _before, state):
        if state.inspection and state.inspection.in_pods:
            self._gathered.add(state.inspection.name)

    def on_loaded(self, trainer, name, data):
        run = self.facts.runs[trainer.token]
        if self._resumed.setdefault(trainer.token, name) != name:
            self.fail(f"{trainer} resumes {name}, and another {self._resumed[trainer.token]}")
        if run is not self.facts.current:
            return
        loaded = self.facts.checkpoints.get(name)
        # The pods may have a good copy of a checkpoint that is damaged in the storage.
        from_pod = trainer.saver.holding(name) is not self.world.volume
        is_sound = loaded and from_pod and data == _sound_file(trainer, loaded)
        if loaded and loaded.marked_at is None and name not in self._gathered:
            self.fail(f"{trainer} resumes {name}, which is not committed")
        if loaded and (loaded.damaged_at or math.inf) < run.started and not is_sound:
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


class OneCheckpointInEachPlace(Checker):
    """Checks that no two checkpoints have the same sequence number, by which they are ordered."""

    def __init__(self, world):
        super().__init__(world)
        self._by_sequence = {}

    def on_marked(self, checkpoint):
        manifest = self.world.volume.folders[checkpoint.name].get(layout.MANIFEST)
        if manifest and not checkpoint.damaged_at:
            sequence = json.loads(manifest)["sequence"]
            if (other := self._by_sequence.get(sequence)) and other.usable:
                self.fail(f"{checkpoint.name} and {other.name} are both number {sequence}")
            self._by_sequence[sequence] = checkpoint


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

    That includes a save which a later attempt inherits from the pods. One that is adopted from the
    storage is not counted, since nobody has timed it.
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
        state, before = (self.facts.records[n] for n in (keys.CHECKPOINT_STATE, keys.SAVE_METRICS))
        after = changes.get(JOB.prefix + keys.SAVE_METRICS)
        added = after and _saves_in(record_cache.decode(SaveMetrics, after)) - _saves_in(before)
        save = state and (token, state.settled)
        for key, value in changes.items():
            checkpoint = self.facts.checkpoints.get(key.removeprefix(JOB.prefix + keys.COMMITS))
            if not (checkpoint and value):
                continue
            is_inherited = state and state.token == token and checkpoint.name in state.inherited
            save = checkpoint.name if is_inherited else save
            is_due = not checkpoint.recorded and (is_inherited or checkpoint.token == token)
            if is_due and not added and checkpoint.name not in self._begun_before_a_reset:
                self.fail(f"{checkpoint.name} is committed without being tallied")
        # A protection changes the record together with the `CheckpointState`, and counts nothing.
        if added or (after and JOB.prefix + keys.CHECKPOINT_STATE not in changes):
            if added != 1:
                self.fail(f"one save changed the tally by {added}")
            if save in self._tallied:
                self.fail(f"the save {save} is tallied twice")
            self._tallied.add(save)


def _saves_in(save_metrics):
    if save_metrics is None:
        return 0
    return save_metrics.failed_saves + sum(
        sum(each.counts) for each in save_metrics.save_seconds.values()
    )
