"""Checks the copies of saves that the job's pods hold."""

import collections
import math

from laststep_sidecar.storage import shards
from tests.simulation.checkers.base import Checker
from tests.simulation.checkers.rounds import NoticeLosesNoStep
from tests.simulation.pod_folders import save_of
from tests.simulation.rescue_faults import ECC_ERROR

# A sidecar's view of the store is at most this old, unless a fault holds it up.
LAG_SECONDS = 1.0
# The operator and the peers may go on avoiding a pod for this long after it is back.
AFTERMATH_SECONDS = 20.0


class Troubles(Checker):
    """A base for checkers that tracks which pods the job could not count on, and until when."""

    PASSING = ("sidecar_kill", "sidecar_away", "sidecar_pause", "partition", "firewall", "delay")
    FINAL = ("forced_deletion", "launcher_kill")

    def __init__(self, world):
        super().__init__(world)
        self.troubled_until = collections.defaultdict(lambda: -math.inf)
        self.reset = False

    def on_fault(self, name, _phase, pod, seconds):
        if name in self.FINAL or self.is_silence(name):
            self.troubled_until[pod] = math.inf
        elif name in self.PASSING:
            until = self.now + seconds + AFTERMATH_SECONDS
            self.troubled_until[pod] = max(self.troubled_until[pod], until)

    def on_noticed(self, pod, _lead_seconds):
        self.troubled_until[pod] = math.inf

    def on_taken_away(self, pod):
        self.troubled_until[pod] = math.inf

    def on_store_reset(self, _values):
        self.reset = True

    def is_doomed(self, pod):
        """Returns whether a fault has ended the pod, or may rightly lead to its end."""
        return self.troubled_until[pod] == math.inf


class ProtectedMeansSafe(Troubles):
    """Checks that a save is called protected only if it would survive the loss that is expected.

    That is the loss of the pods under notice, or of any one pod. The coordinator cannot know at
    once of a notice, of a lost node or of a changed byte, so those copies count.
    """

    def __init__(self, world):
        super().__init__(world)
        self._leaving_since, self._had = {}, collections.defaultdict(set)

    def on_peers(self, _before, peers):
        leaving = (peer.uid for peer in peers.pods if peer.leaving) if peers else ()
        self._leaving_since = {uid: self._leaving_since.get(uid, self.now) for uid in leaving}

    def on_copy_changed(self, pod, name):
        self._had[name].add(pod)

    def on_dropping(self, pod, _volume, folder):
        if "memory_shortage" in self.facts.faults and folder.startswith(shards.FOLDER_PREFIX):
            self._had[save_of(folder)].add(pod)

    def _is_known_to_leave(self, pod):
        is_calm = set(self.facts.faults) <= set(NoticeLosesNoStep.HARMLESS)
        return is_calm and self.now - self._leaving_since.get(pod.uid, math.inf) > LAG_SECONDS

    def on_ledger(self, before, state):
        protected = state.protected
        if not protected or (before and before.protected == protected):
            return
        checkpoint = self.facts.checkpoints[protected.name]
        if checkpoint.token != state.token:  # it has been resumed, and nothing else is claimed
            return
        members = map(self.world.api.pod, self.facts.runs[state.token].attempt.members)
        at_risk = {
            pod
            for pod in members
            if self.is_doomed(pod) or pod.deleting or "withdrawn_notice" in self.facts.faults
        }
        for rank in range(checkpoint.world_size):
            holders = {*self.facts.holders(checkpoint, rank), *self._had[checkpoint.name]}
            staying = [pod for pod in holders if not self._is_known_to_leave(pod)]
            survives = len(staying) > 1 or any(at_risk - {pod} for pod in staying)
            if not (survives or rank in checkpoint.finished_ranks):
                where = sorted(pod.uid for pod in holders)
                self.fail(f"{checkpoint.name} is protected, and only {where} hold rank {rank}")
        self.world.publish("checked", "handovers in memory" if state.handed_over else "protections")


class LastCopyIsKept(Troubles):
    """Checks that only a fault takes away the last copy of the newest protected save.

    No sidecar may delete it, and the operator may neither end its pod nor suspend the job.
    """

    def _has_successor(self, protected, counts):
        """Returns whether a save of at least the same step is whole, and will be kept."""
        return any(
            each.save.step >= protected.save.step
            and (each is protected or each.marked_at or not each.only_if_best)
            and counts(each)
            for each in self.facts.checkpoints.values()
        )

    def _require_held(self, counts, ignored, action):
        protected, is_held = self.facts.protected, self.facts.is_held
        if self.reset or not (protected and is_held(protected)):
            return
        if not self._has_successor(protected, lambda each: is_held(each, counts, ignored)):
            self.fail(f"{action}, and {protected.name} is lost")

    def on_dropping(self, pod, volume, folder):
        protected = self.facts.protected
        if not (protected and protected.name == save_of(folder)):
            return
        # A pod that is short of memory may not know yet that the other holder is lost.
        is_short = "memory_shortage" in self.facts.faults

        def counts(other):
            return not other.over or (is_short and self.is_doomed(other))

        self._require_held(counts, (volume, folder), f"{pod} deletes {folder}")

    def on_pod_ending(self, pod):
        if not self.is_doomed(pod) and self.troubled_until[pod] < self.now:
            self._require_held(
                lambda other: other is not pod and not other.over, None, f"{pod} ends"
            )

    def on_status(self, before, status):
        protected = self.facts.protected
        if status.phase == before.phase or status.phase not in ("Suspended", "Succeeded"):
            return
        self.world.publish("checked", f"jobs whose last save was stored when {status.phase}")
        if self.reset or not protected or self._has_successor(protected, lambda each: each.whole):
            return
        if self.facts.is_held(protected, lambda pod: self.troubled_until[pod] < self.now):
            self.fail(f"the job is {status.phase}, and {protected.name} is only in its pods")


class NewestSaveIsResumed(Troubles):
    """Checks that an attempt resumes the newest save which the pods and the storage hold together.

    A pod counts if no fault touches it from the attempt's start until the ranks load. A save does
    not count if a coordinator has discarded it.
    """

    def __init__(self, world):
        super().__init__(world)
        self._held, self._changed = {}, set()
        """For each attempt's token, the holders of each save's ranks when the attempt began."""

    def on_copy_changed(self, pod, name):
        self._changed.add((pod, name))

    def on_attempt(self, _before, attempt):
        if attempt.stage == "running" and attempt.token not in self._held:
            self._held[attempt.token] = [
                (each, [self.facts.holders(each, rank) for rank in missing])
                for each in self.facts.checkpoints.values()
                if self._is_pending(each)
                for missing in [[r for r in range(each.world_size) if not each.stores(r)]]
            ]

    def _is_pending(self, checkpoint):
        """Returns whether the last coordinator that chose a resume may still commit a save."""
        states = [run.state for run in self.facts.runs.values() if run.state and run.state.ready]
        if checkpoint.marked_at or checkpoint.only_if_best or not states:
            return False
        ranks = self.world.groups[checkpoint.token].ranks
        if checkpoint.save.rescued and any(each.logged_error is ECC_ERROR for each in ranks):
            return False
        state = states[-1]
        if state.protected and state.protected.name == checkpoint.name:
            return True
        if checkpoint.token == state.token:
            return checkpoint.save.frequent or checkpoint.save.ordinal >= state.settled
        return checkpoint.name in state.inherited

    def on_loaded(self, trainer, name, _data):
        run, loaded = self.facts.runs[trainer.token], self.facts.checkpoints.get(name)
        if run is not self.facts.current or self.reset or run.trainers:
            return
        if loaded and loaded.marked_at is None:
            self.world.publish("checked", "resumes of a save that only the pods held")
        if loaded and loaded.save.frequent:
            self.world.publish("checked", "resumes of a frequent save")
        earlier = (each for each in self.facts.runs.values() if each.state and each.state.ready)
        since = max((each.started for each in earlier if each is not run), default=0)
        for checkpoint, ranks in self._held[trainer.token]:

            def counts(pod, checkpoint=checkpoint):
                is_sound = (pod, checkpoint.name) not in self._changed
                return is_sound and not pod.over and self.troubled_until[pod] < since

            is_newer = checkpoint.save.step > (loaded.save.step if loaded else 0)
            if is_newer and ranks and all(any(map(counts, holders)) for holders in ranks):
                self.fail(f"{trainer} resumes {name or 'nothing'}; pods held {checkpoint.name}")


class StaleAttemptCopiesNothing(Checker):
    """Checks that no pod takes a copy from a sender that is behind it by an attempt."""

    def on_copied(self, pod, name, sender):
        if sender.attempt < (known := pod.sidecar.core.worker.attempt.number):
            self.fail(f"{pod}, in attempt {known}, takes {name} from attempt {sender.attempt}")


class MemoryIsBounded(Checker):
    """Checks that the shards in a pod's memory do not pile up, however many saves are made."""

    PER_WORKER = 6
    """The saves in the upload queue, the newest two, and the protected or durable one."""
    FREQUENT_PER_WORKER = 4
    """Three frequent saves, and one that has just arrived. An inherited one counts as regular."""

    def __init__(self, world):
        super().__init__(world)
        self._frequent = set()

    def on_saving(self, trainer, save, name, _only_if_best):
        if save.frequent:
            self._frequent.add(name)
            unsealed = self._frequent.intersection(trainer.pod.memory.folders)
            if len(unsealed) > self.FREQUENT_PER_WORKER:
                self.fail(f"{trainer.pod} still has its ranks' folders {sorted(unsealed)}")

    def on_ledger(self, _before, state):
        self._frequent.difference_update(state.inherited)

    def on_holding(self, pod, folder):
        ranks, script = folder.rpartition(".")[2], self.scenario
        names = {save_of(name) for name in pod.memory.folders if name.endswith(f".{ranks}")}
        held, frequent = names - self._frequent, names & self._frequent
        if len(frequent) > self.FREQUENT_PER_WORKER:
            self.fail(f"{pod} holds {len(frequent)} frequent saves of the ranks {ranks}")
        # A `job.save` may be the best checkpoint, which no newer save replaces.
        if len(held) > self.PER_WORKER + script.only_if_best * len(script.manual_saves):
            self.fail(f"{pod} holds {len(held)} shards of the ranks {ranks}")
