"""Checks when attempts end, and the causes that are recorded for their ends."""

import collections
import math

from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.scenario import FREEZES, STEP_TIMEOUT_SECONDS

FAILURES = ("RankFailed", "Hung", "Fatal")
PREEMPTIONS = ("Preempted", "WorkerLost")
BLAMED = {"rank_kill", "operator_kill", "script_error", "device_error", "device_abort"}
"""With only these faults, a failure has to name a rank that one of them has struck."""
UPLOAD_WAIT_SECONDS = 10.0


class Causes(Checker):
    """A base for checkers that tracks the injected faults which may rightly end an attempt."""

    def __init__(self, world):
        super().__init__(world)
        self.doomed_pods, self.crashed_pods, self.failed_tokens = set(), set(), set()
        self.spec_changed = self.reset = False
        self._paused = collections.Counter()

    def on_fault(self, name, _phase, pod, seconds):
        if self.is_silence(name) or name == "forced_deletion":
            self.doomed_pods.add(pod.uid)
        elif name == "launcher_kill":
            self.crashed_pods.add(pod.node.name)
        elif name in ("suspension", "template_change", "resize", "command"):
            self.spec_changed = True

    def on_noticed(self, pod, _lead_seconds):
        self.doomed_pods.add(pod.uid)

    def on_taken_away(self, pod):
        self.doomed_pods.add(pod.uid)

    def on_store_reset(self, _values):
        self.reset = True

    def on_rank_killed(self, trainer):
        self.failed_tokens.add(trainer.token)

    def on_hung(self, trainer):
        self.failed_tokens.add(trainer.token)

    def on_rank_paused(self, trainer, seconds):
        """Counts pauses that add up to the step timeout as a hang."""
        self._paused[trainer.token] += seconds
        if self._paused[trainer.token] > STEP_TIMEOUT_SECONDS - 5:
            self.failed_tokens.add(trainer.token)

    def on_crashed(self, trainer, why):
        if why == "the checkpoint does not load" and "damage" in self.facts.faults:
            self.failed_tokens.add(trainer.token)

    def runs_of(self, end):
        """Returns the runs with the end's attempt number. A wiped store can lead to several."""
        return [run for run in self.facts.runs.values() if run.attempt.number == end.attempt]

    def was_interrupted(self, end):
        """Returns whether a notice, a lost node, a spec change or a store reset caused the end."""
        members = (uid for run in self.runs_of(end) for uid in run.attempt.members)
        return self.reset or self.spec_changed or self.doomed_pods.intersection(members)

    def has_failed(self, end):
        """Returns whether a killed or hung rank, or a crashed pod, explains the end."""
        nodes = {pod.uid: pod.node.name for pod in self.world.api.pods}
        return end.node in self.crashed_pods or any(
            run.attempt.token in self.failed_tokens
            or any(nodes[uid] in self.crashed_pods for uid in run.attempt.members)
            for run in self.runs_of(end)
        )


class DoNoHarm(Causes):
    """Checks guarantee 6: training goes on while the operator, etcd, a sidecar or a bucket is down.

    The exception is a rank that is in a round.
    """

    def __init__(self, world):
        super().__init__(world)
        self._stepped = {}
        self._hung = set()

    def on_fenced(self, trainer, step, open_round):
        # A restore of the store can undo a round in which the rank has voted.
        if open_round is None and not self.reset:
            self.fail(f"{trainer} waits at step {step}, and is in no round")

    def on_hung(self, trainer):
        super().on_hung(trainer)
        self._hung.add((trainer.token, trainer.pod.uid))

    def on_held_up(self, trainer, seconds):
        """Fails if a rank waits long for an upload, unless a fault has slowed its sidecar."""
        # A worker uploads a save only once all its ranks have written their share. So beside a
        # hung rank, this one waits for that rank and not for an upload, until the watchdog acts.
        if (trainer.token, trainer.pod.uid) in self._hung:
            return
        # The same goes for a rank that has fallen behind in `job.stop`, waiting for a sync round.
        peers = (each.rank for each in trainer.pod.launcher.trainers if each is not trainer)
        if any(peer.stop and peer.step < trainer.rank.step for peer in peers):
            return
        slow_sidecar = {"sidecar_pause", "rank_pause", "delay", *FREEZES}
        if seconds > UPLOAD_WAIT_SECONDS and slow_sidecar.isdisjoint(self.facts.faults):
            self.fail(f"{trainer} has waited {seconds:.0f} s for an upload, instead of training")

    def on_ending_ranks(self, launcher, token):
        attempt = self.facts.records[keys.ATTEMPT]
        if attempt and (attempt.token, attempt.stage) == (token, "running") and not self.reset:
            self.fail(f"{launcher} ends the ranks of an attempt that is running")

    def on_stepped(self, trainer, _step, _save):
        if trainer.pod.uid not in self.doomed_pods:
            self._stepped[trainer] = self._stepped.get(trainer, (-math.inf,))[-1], self.now

    def on_attempt(self, before, attempt):
        """Fails if an isolated node ends an attempt whose other ranks still complete steps."""
        begins_to_end = before and (before.stage, attempt.stage) == ("running", "ending")
        if not begins_to_end or set(self.facts.faults) != {"isolation"}:
            return
        for trainer, (earlier, last) in self._stepped.items():
            witness = trainer.alive and trainer.pod.uid not in self.doomed_pods
            if witness and self.now - last < 1.5 and last - earlier < 3.5:
                self.fail(f"attempt {attempt.number} is ended while {trainer} advances")

    def on_pulse(self, _before, watchdog_state):
        if (
            watchdog_state.hang
            and watchdog_state.token not in self.failed_tokens
            and not self._may_hang(watchdog_state.token)
        ):
            self.fail(f"the watchdog finds a hang, and there is none: {watchdog_state.hang}")

    def _may_hang(self, token):
        """Returns whether the attempt has lost a pod, whose peers may then really hang."""
        return any(
            not self.world.api.pod(uid).running for uid in self.facts.runs[token].attempt.members
        )

    def _was_below_size(self, end):
        return any(len(run.attempt.members) < self.scenario.workers for run in self.runs_of(end))

    def on_attempt_ended(self, end):
        if end.cause == "StoreReset" and not self.reset:
            self.fail(
                f"attempt {end.attempt} is ended for a reset of the store, and there was none"
            )
        harmless = end.cause != "Completed" and end.cause not in FAILURES
        harmless &= not (end.cause == "Resized" and self._was_below_size(end))
        if harmless and not (self.was_interrupted(end) or self.has_failed(end)):
            self.fail(f"attempt {end.attempt} was healthy, and is ended: {end.message}")


class InterruptionsAreFree(Causes):
    """Checks guarantee 7: an interruption is neither failure nor success. Failures count once."""

    def __init__(self, world):
        super().__init__(world)
        self._ends, self._exported, self._killed = [], set(), []

    def on_rank_killed(self, trainer):
        super().on_rank_killed(trainer)
        self._killed.append(trainer.number)

    def on_exported(self, trainer, step, _weights):
        self._exported.add((trainer.token, trainer.number))
        ends = (each for each in self.facts.checkpoints.values() if each.marked_at)
        if not any(each.save.step == step for each in ends):
            self.fail(f"{trainer} leaves its loop at step {step}, which is not committed")

    def on_attempt_ended(self, end):
        self._ends.append(end)
        if end.cause == "Completed":
            attempt = self.runs_of(end)[-1].attempt
            if any((attempt.token, n) not in self._exported for n in range(attempt.world_size)):
                self.fail(f"attempt {end.attempt} counts as a success, and a rank did not finish")
        elif end.cause == "Fatal":
            checkpoints = self.facts.checkpoints.values()
            if "damage" not in self.facts.faults or any(each.usable for each in checkpoints):
                self.fail(f"the job fails for good: {end.message}")
        elif end.cause in FAILURES and not self.has_failed(end):
            self.fail(f"attempt {end.attempt} counts as a failure: {end.message}")
        elif set(self.facts.faults) <= BLAMED and self.has_failed(end):
            blamed = end.rank if end.cause == "RankFailed" else None
            if blamed not in self._killed:
                self.fail(f"ranks {self._killed} were killed, and the cause given is {end.message}")

    def on_status(self, _before, status):
        causes = [end.cause for end in self._ends]
        counts = sum(c in FAILURES for c in causes), sum(c in PREEMPTIONS for c in causes)
        if (status.failures, status.preemptions) != counts:
            self.fail(f"{status.failures} failures and {status.preemptions} preemptions: {causes}")
        if status.failures > len(self.failed_tokens) + len(self.crashed_pods) + ("Fatal" in causes):
            self.fail(f"{status.failures} failures are more than there were")


class Progress(Checker):
    """Checks that the job finishes once the faults have stopped."""

    def on_out_of_time(self):
        status = self.world.api.job.status
        self.fail(f"the job is stuck at step {status.step}, {status.phase}: {status.message}")
