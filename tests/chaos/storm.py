"""Injects faults in bursts, within which they overlap, and checks the job after each burst."""

import concurrent.futures
import contextlib
import signal
import time
from collections import Counter

import psutil

from tests.chaos import faults, losses
from tests.chaos.phases import phase
from tests.support.wait import until

BURST = (8, 18)
# The share of the bursts in which no fault takes a rank, so that no step at all may be lost.
NON_DESTRUCTIVE_SHARE = 0.4
# The operator may end an attempt this long after a node has thawed, or a wiped store is back.
AFTERMATH_SECONDS = 10
PHASE_WAIT_SECONDS = 3
RECOVERY_SECONDS = 240


class Violation(Exception):
    """Reports that the job broke one of the guarantees that the chaos run checks."""


class FaultInjector:
    """Injects random faults into one running job, heals them, and checks that it recovers."""

    def __init__(self, job, records, operators, random):
        self.injected = Counter()
        """The number of faults injected so far, by kind and phase."""
        self.recovery_seconds = []
        self._job, self._records, self._random = job, records, random
        self._operators = operators
        self._healing = {}
        self._fault_spans = []
        self._started = time.monotonic()

    def run(self, total):
        """Injects bursts of faults until `total` faults have been injected."""
        self._await_progress()
        with concurrent.futures.ThreadPoolExecutor(BURST[1]) as self._healers:
            while left := total - self.injected.total():
                self._burst(min(left, self._random.randint(*BURST)))

    def _burst(self, size):
        """Injects up to `size` faults, waits for the job to recover, and checks the guarantees."""
        job, failures = self._job, self._job.status["failures"]
        injected = []
        for kind in self._draw(size):
            if self._inject(kind, restart_is_due=any(map(faults.restarts_the_job, injected))):
                injected.append(kind)
        while self._healing:
            self._healing.popitem()[1].result()
        healed_at = time.monotonic()
        self._await_progress()
        self.recovery_seconds.append(time.monotonic() - healed_at)
        status = job.status
        counted = status["failures"] - failures
        kills = sum(kind in faults.MAY_COUNT_AS_FAILURES for kind in injected)
        if counted > kills:
            raise Violation(f"{counted} failures were counted for {kills} kills")
        for end in status["history"]:
            failed = end["cause"] in ("RankFailed", "Hung", "Fatal")
            if failed and end.get("exitCode") != 128 + signal.SIGKILL:
                raise Violation(f"attempt {end['attempt']} failed of no kill: {end['message']}")
        self.check_checkpoints()
        self.check_losses()
        self._log(f"well again: attempt {status['attempts']}, step {status['step']}")

    def _draw(self, size):
        """Returns `size` random kinds of fault, in the order in which to inject them."""
        random, allowed = self._random, faults.kinds_for(self._job.storage)
        if non_destructive := random.random() < NON_DESTRUCTIVE_SHARE:
            allowed = [kind for kind in allowed if kind not in faults.DESTRUCTIVE]
        kinds = random.choices(allowed, [faults.WEIGHTS[kind] for kind in allowed], k=size)
        # Faults that cause no restart go first, or nearly all would land during a restart.
        kinds.sort(key=lambda kind: random.random() + 0.6 * faults.restarts_the_job(kind))
        first = next((n for n, kind in enumerate(kinds) if faults.restarts_the_job(kind)), 0)
        if non_destructive and first:  # so that a save is needed just when it cannot be committed
            kinds[first - 1] = random.choice([k for k in allowed if k in faults.SAVE_BLOCKERS])
        return kinds

    def check_losses(self):
        """Fails on a needless loss of steps, and counts the attempts that lost no rank."""
        attempts = self._job.attempts()
        for loss in losses.losses(attempts, self._fault_spans, self._job.storage.ranks_write_to_it):
            raise Violation(loss)
        return len(losses.ended_with_ranks_alive(attempts, self._fault_spans))

    def check_checkpoints(self):
        """Raises Violation if a checkpoint is damaged or none is left."""
        if damaged := self._job.events("CheckpointDamaged"):
            raise Violation(damaged[0][1])
        try:
            listed = self._job.checkpoints()
        except AssertionError as error:
            raise Violation(f"a checkpoint is torn: {error}") from None
        if not listed:
            raise Violation("no committed checkpoint is left")

    def _inject(self, kind, restart_is_due):
        """Injects one fault and schedules its healing. Returns False if it had no free target."""
        busy = {target for target, healing in self._healing.items() if not healing.done()}
        if kind.startswith("etcd") and "etcd" in busy:
            return False
        try:
            fault = faults.prepare(kind, self._job, self._operators, self._random)
            if fault.target in busy:
                return False
            injected_in = self._await_random_phase(restart_is_due)
            injected_at = time.time()
            fault.inject()
        except (LookupError, psutil.NoSuchProcess):
            return False
        seconds = fault.longest_seconds * self._random.uniform(0.1, 1)
        if kind in faults.DESTRUCTIVE:
            aftermath = AFTERMATH_SECONDS if kind in ("node frozen", "etcd wiped") else 2
            self._fault_spans.append((injected_at, time.time() + seconds + aftermath))
        if healed := self._healing.get(fault.target):
            healed.result()
        self._healing[fault.target] = self._healers.submit(_heal, fault, seconds)
        self.injected[kind, injected_in] += 1
        lasting = f", for {seconds:.1f} s" if seconds else ""
        self._log(f"{self.injected.total():3} in {injected_in:8} {kind} ({fault.target}{lasting})")
        return True

    def _await_random_phase(self, restart_is_due):
        """Waits briefly for a randomly chosen phase, and returns the phase that the job is in."""
        wanted = self._random.choice(["training", "round", "round", "save", "commit", "commit"])
        if restart_is_due and self._random.random() < 0.7:
            wanted = "restart"
        if self._records.read(phase) == "restart":
            time.sleep(self._random.uniform(0, PHASE_WAIT_SECONDS / 2))
        elif self._records.wait_for(
            lambda record_cache: phase(record_cache) == wanted, PHASE_WAIT_SECONDS
        ):
            return wanted
        return self._records.read(phase)

    def _await_progress(self):
        """Waits until a running attempt has committed steps that it ran after this call began."""
        job, first_seen = self._job, {}

        def has_progressed():
            for operator in self._operators:
                if not operator.running:  # A replica exits when it loses its Lease.
                    self._log(f"{operator.name} has exited, and is restarted")
                    operator.start()
            status, (attempt, step) = job.status, job.progress()
            if status["phase"] in ("Succeeded", "Failed"):
                raise Violation(f"the job ended as {status['phase']}: {status['message']}")
            first_seen.setdefault(attempt, step)
            saved = status["lastCheckpoint"]
            return (
                (status["phase"], status["attempts"]) == ("Running", attempt)
                and saved["reason"] != "preemption"
                and first_seen[attempt] + 2 < saved["step"] <= step
            )

        try:
            until(has_progressed, RECOVERY_SECONDS)
        except TimeoutError:
            doing = "{phase}: {message}".format(**job.status)
            raise Violation(f"no progress for {RECOVERY_SECONDS} s; the job is {doing}") from None

    def _log(self, text):
        print(f"{time.monotonic() - self._started:6.1f} s  {text}", flush=True)


def _heal(fault, seconds):
    time.sleep(seconds)
    with contextlib.suppress(psutil.NoSuchProcess):
        fault.heal()
