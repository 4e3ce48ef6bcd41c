"""Checks how soon a job with probes goes on after a loss, and what becomes of its spares."""

from laststep_store.schema import keys
from tests.simulation.checkers.base import Checker
from tests.simulation.checkers.rescues import seconds_to_rescue

POLL_SECONDS = 0.5
PLAIN_LOSSES = {"node_kill", "two_node_kill", "notice", "eviction", "notice_in_restart"}
"""The faults that take pods away, and leave all else in order."""


class Polling(Checker):
    """A base for checkers of conditions that must not last. It acts only in jobs with probes."""

    def __init__(self, world):
        super().__init__(world)
        self._since, self.leaving = {}, set()
        if self.scenario.probes:
            world.kernel.after(POLL_SECONDS, self._poll)

    def _poll(self):
        if self.facts.current and set(self.facts.faults) <= PLAIN_LOSSES:
            self.check(self.facts.current)
        self.world.kernel.after(POLL_SECONDS, self._poll)

    def check(self, run):
        raise NotImplementedError

    def limit(self, what, holds, seconds):
        """Fails if the condition that `what` describes has held for more than `seconds`."""
        if not holds:
            self._since.pop(what, None)
        elif self.now - self._since.setdefault(what, self.now) > seconds:
            self.fail(f"{what} for {seconds:.0f} s")

    def on_noticed(self, pod, _lead_seconds):
        self.leaving.add(pod)

    def can_train(self, run):
        """Returns whether the attempt is running, and has all of its pods."""
        members = map(self.world.api.pod, run.attempt.members)
        is_running = self.facts.records[keys.ATTEMPT].stage == "running"
        return is_running and all(pod.running for pod in members)


class GoesOnWithThePodsItHas(Polling):
    """Checks that a job does not wait for a new node while it has enough pods, spares included.

    After a notice during a restart, `minWorkers` pods are enough.
    """

    PROBED_SECONDS = 6.0
    LEASED_SECONDS = 30.0
    """The limit where probes may be unable to tell, so that the leases have to lapse."""

    def __init__(self, world):
        super().__init__(world)
        self._losses, self._is_probed = 0, True

    def on_taken_away(self, pod):
        run = self.facts.current
        if pod not in self.leaving:
            self._losses += 1
            self._is_probed &= self._losses == 1 and bool(run) and self.now > run.started + 2

    def check(self, run):
        script = self.scenario
        # Ranks that do not synchronise train on without the lost one.
        if not (script.synchronised and script.storage == "quick"):
            return
        pods = [pod for pod in self.world.api.pods if pod.running and pod not in self.leaving]
        needed = script.workers
        if self.facts.faults == ["notice_in_restart"] and len(self.leaving) == 2:
            needed = script.min_workers or needed
        seconds = self.PROBED_SECONDS if self._is_probed else self.LEASED_SECONDS
        seconds += 2 * script.step_seconds + script.whole_save_seconds + seconds_to_rescue(script)
        is_idle = not self.can_train(run) and not any(t.rank.end for t in run.trainers)
        self.limit("the job has enough pods, and waits", is_idle and len(pods) >= needed, seconds)


class SparesAreReplaced(Polling):
    """Checks that a running job has its spares, and that a promoted one gets its worker's label."""

    SECONDS = 4.0

    def check(self, run):
        views = (view for _, view in self.world.api.objects["pod"].values() if view)
        labels = {view.uid: view.is_spare for view in views if not view.deleting}
        beside = labels.keys() - run.attempt.members
        is_calm = self.can_train(run) and self.leaving.isdisjoint(
            map(self.world.api.pod, run.attempt.members)
        )
        self.limit(
            "a spare is missing", is_calm and len(beside) < self.scenario.spares, self.SECONDS
        )
        unlabeled = any(labels.get(uid) for uid in run.attempt.members)
        self.limit("a member is labeled as a spare", is_calm and unlabeled, self.SECONDS)

    def on_loaded(self, trainer, _name, _data):
        if trainer.pod.worker < 0:
            self.world.publish("checked", "ranks that ran on a promoted spare")


class NoFalseAlarm(Checker):
    """Checks that pauses, outages of the store and brief network faults make no pod unreachable."""

    BRIEF = ("network_blip", "delay", "sidecar_pause", "sidecar_kill", "rank_pause", "partition")
    BRIEF += ("store_outage", "isolation", "operator_kill", "worker_freeze", "trainer_freeze")

    def __init__(self, world):
        super().__init__(world)
        self._struck = None

    def on_peers(self, _before, peers):
        if not (peers and peers.unreachable):
            return
        self.world.publish("checked", "lists of peers with an unreachable pod")
        # In a larger job, a node that is cut off must not make the others unreachable.
        is_one_cut = self.facts.faults == ["network_cut"] and self.scenario.workers > 2
        for pod in map(self.world.api.pod, peers.unreachable):
            is_harmless = set(self.facts.faults) <= set(self.BRIEF)
            if is_harmless or (is_one_cut and pod is not self._struck):
                self.fail(f"{pod} is listed as unreachable")

    def on_fault(self, _name, _phase, pod, _seconds):
        self._struck = pod


class FrozenWorkersAreFound(Checker):
    """Checks that a frozen worker ends its attempt as lost, before the step's timeout."""

    SECONDS = 36.0

    def __init__(self, world):
        super().__init__(world)
        self._frozen = None

    def on_fault(self, name, _phase, pod, seconds):
        run, script, self._frozen = self.facts.current, self.scenario, None
        if name not in ("worker_freeze", "trainer_freeze") or self.facts.faults:
            return
        steps = [trainer.rank.step for trainer in run.trainers] if run else []
        is_training = steps and 2 < min(steps) < (script.stop_at or script.steps) - 2
        if is_training and script.synchronised and pod.launcher.trainers and seconds > self.SECONDS:
            self._frozen = run
            self.world.kernel.after(self.SECONDS + seconds_to_rescue(script), self._require_ended)

    def _require_ended(self):
        if self._frozen and self.facts.records[keys.ATTEMPT].stage == "running":
            self.fail(f"a worker has been frozen for {self.SECONDS:.0f} s")

    def on_attempt_ended(self, end):
        if self._frozen:
            self._frozen = None
            if end.cause != "WorkerLost":
                self.fail(f"a worker was frozen, and the cause given is {end.message}")
            self.world.publish("checked", "frozen workers that were found")
