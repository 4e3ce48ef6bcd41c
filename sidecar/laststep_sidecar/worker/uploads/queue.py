"""One worker's saves on their way from its stage to object storage. No I/O, and no clock."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import MAX_TEXT_LENGTH, Decision, SaveResult
from laststep_sidecar.stopwatch import Stopwatch
from laststep_sidecar.worker.uploads import superseding
from laststep_store.schema.records import Attempt, CheckpointState, UploadAdvice

# While saves are committed this quickly, the ranks wait for each, and none has to be given up.
QUICK_SECONDS = 5.0
# With this many saves in the stage that may not be given up, the ranks wait before they add one.
MAX_IRREPLACEABLE = 4
RESULTS_PER_REPORT = 8
# About how long an outage has lasted when a probe finds it.
DETECTION_SECONDS = 15.0
MAX_STUCK_SECONDS = 180.0


class UploadQueue:
    """The saves of one attempt that this worker's ranks have staged, until they are settled."""

    def __init__(self, attempt: Attempt, node_rank: int) -> None:
        self.attempt, self.node_rank = attempt, node_rank
        self.checkpoint_state = CheckpointState(attempt.token)
        self.advice = UploadAdvice(attempt.token)
        self.next_ordinal = 0
        """Every save with a lower ordinal is waiting, finished or settled."""
        self.last_step = 0
        """The step of the newest save that it has next_ordinal of. No later save has a lower one."""
        self.waiting: dict[int, SaveResult] = {}
        """The saves that have yet to be uploaded, by ordinal. It includes `running`."""
        self.finished: dict[int, SaveResult] = {}
        """The saves that were uploaded, have failed or were given up, by ordinal."""
        self.running: SaveResult | None = None
        self.outage: str | None = None
        """Why the bucket cannot be used just now."""
        self.is_over = False
        """Whether a later attempt has begun, which can only adopt these saves."""
        self.is_reconciled = False
        """After that: whether the saves that a lost worker never uploaded have been given up."""
        self.changes = 0
        self._outage_watch = Stopwatch()
        self._late_steps: set[int] = set()
        self._added_at: dict[int, float] = {}
        self._was_slow = False

    def name_of(self, result: SaveResult) -> str:
        return checkpoint_name(self.attempt.token, result.save)

    def ranks_at(self, node_rank: int) -> range:
        count = self.attempt.ranks_per_worker
        return range(node_rank * count, (node_rank + 1) * count)

    @property
    def uploaded(self) -> list[SaveResult]:
        """The saves that are in the bucket and not settled yet, oldest first."""
        return [result for _, result in sorted(self.finished.items()) if not result.error]

    def observe_records(
        self,
        attempt: Attempt,
        checkpoint_state: CheckpointState | None,
        advice: UploadAdvice | None,
    ) -> None:
        self.attempt = attempt
        if checkpoint_state and checkpoint_state.version >= self.checkpoint_state.version:
            self.checkpoint_state, self.next_ordinal = (
                checkpoint_state,
                max(self.next_ordinal, checkpoint_state.settled),
            )
        if advice and self.node_rank > 0:  # worker 0 makes its own
            self.advice = advice

    def forget_settled(self, now: float) -> None:
        for ordinal in [n for n in self._added_at if n < self.checkpoint_state.settled]:
            self.waiting.pop(ordinal, None)
            result = self.finished.pop(ordinal, None)
            slow = now - self._added_at.pop(ordinal) > QUICK_SECONDS
            if slow or (result and not result.error):
                self._was_slow = slow
            self.changes += 1

    def observe_results(self, results: Iterable[SaveResult], now: float) -> None:
        """Take the ranks' results, in order and without gaps."""
        for result in results:
            if result.save.ordinal == self.next_ordinal:
                self.add(result, now)

    def add(self, result: SaveResult, now: float) -> None:
        ordinal = result.save.ordinal
        self.next_ordinal, self._added_at[ordinal] = max(self.next_ordinal, ordinal + 1), now
        self.waiting[ordinal], self.last_step = result, result.save.step
        self.changes += 1
        if result.error:
            self.finish(replace(result, files=()))

    def finish(self, result: SaveResult) -> None:
        self.waiting.pop(result.save.ordinal, None)
        if result.save.ordinal in self._added_at:  # or else it has been settled meanwhile
            self.finished[result.save.ordinal] = result
        self.changes += 1
        if self.running and self.running.save == result.save:
            self.running = None

    def fail(self, result: SaveResult, cause: object) -> None:
        text = f"worker {self.attempt.worker_at(self.node_rank)}: the upload: {cause}"
        self.finish(replace(result, files=(), error=text[:MAX_TEXT_LENGTH]))

    def give_up(self, result: SaveResult) -> None:
        error = "a newer save has superseded it"
        self.finish(replace(result, files=(), error=error, superseded=True))

    def set_outage(self, outage: str | None) -> None:
        if outage != self.outage:
            self.outage, self.changes = outage, self.changes + 1

    def is_irreplaceable(self, result: SaveResult) -> bool:
        return superseding.is_irreplaceable(result, self.attempt.policy, self.advice)

    def next_to_upload(self) -> SaveResult | None:
        """Return a notice's save if there is one, or else the oldest. In an outage, none."""
        if self.outage or self._awaits_reconciling or not self.waiting:
            return None
        return self._urgent or self.waiting[min(self.waiting)]

    def update_advice(self) -> None:
        """On worker 0, which has rank 0's metrics: note which saves may still become the best."""
        results = [*self.waiting.values(), *self.finished.values()]
        requested = [r.save.ordinal for r in results if not superseding.is_timed(r)]
        if (best := self.attempt.policy.best) and requested and self.node_rank == 0:
            contenders = superseding.contenders(results, best)
            self.advice = UploadAdvice(self.attempt.token, max(requested) + 1, contenders)

    def review(self, decisions: Sequence[Decision], now: float) -> None:
        """Give up what a newer save replaces, and clear `running` if that upload has to stop."""
        outage_seconds = self._outage_watch.read(bool(self.outage), now)
        self._late_steps = {d.step for d in decisions if not d.supersedes}
        if not self.waiting or self._awaits_reconciling:
            return
        newest = self.waiting[max(self.waiting)]
        older = [result for result in self.waiting.values() if result is not newest]
        # Saves are settled in order, so it can fail only together with those before it. The ranks
        # go on waiting rather than lose one that is irreplaceable.
        if self._is_stuck(newest, outage_seconds, now) and not any(
            map(self.is_irreplaceable, older)
        ):
            for result in older:
                self.give_up(result)
            self.fail(newest, self.outage)
            return
        urgent = self._urgent
        if urgent and self.running not in (None, urgent):
            self.running = None
            self.changes += 1
        queued = [each for _, each in sorted(self.waiting.items()) if each is not self.running]
        if not (urgent or self.outage or self.is_over or self._is_slow(now) or len(queued) > 2):
            return
        # When no further save will come, or none can start, all workers take the newest next.
        is_last = self.is_over or (newest.save.blocking and newest.save.reason != "preemption")
        newest_only = bool(urgent or self.outage or is_last)
        for result in superseding.superseded(queued, newest_only=newest_only):
            if result is not urgent and not self.is_irreplaceable(result):
                self.give_up(result)

    def _is_stuck(self, result: SaveResult, outage_seconds: float, now: float) -> bool:
        """Return whether a save should fail for an outage, so that the ranks can train on.

        One that ends the loop never does: the ranks would only write it again. And the more of an
        upload would be lost, the longer it waits for the bucket.
        """
        save = result.save
        if not (self.outage and save.interrupts) or save.end or self.is_over:
            return False
        invested = now - outage_seconds - self._added_at[save.ordinal] - DETECTION_SECONDS
        return outage_seconds >= min(invested, MAX_STUCK_SECONDS)

    @property
    def _urgent(self) -> SaveResult | None:
        """The newest save for a notice, unless older ones stand a better chance to be in time."""
        saves = (r for r in self.waiting.values() if r.save.reason == "preemption")
        newest = max(saves, key=lambda result: result.save.ordinal, default=None)
        is_late = self.is_over or (newest and newest.save.step in self._late_steps)
        return None if is_late else newest

    @property
    def _awaits_reconciling(self) -> bool:
        return self.is_over and not self.is_reconciled

    def _is_slow(self, now: float) -> bool:
        since = self._added_at.get(self.checkpoint_state.settled, now)
        return self._was_slow or now - since > QUICK_SECONDS

    def saves_allowed(self, now: float, *, store_is_up: bool) -> int:
        """Return the ordinal of the first background save that the ranks may not begin yet."""
        if sum(map(self.is_irreplaceable, self.waiting.values())) >= MAX_IRREPLACEABLE:
            return self.next_ordinal
        if store_is_up and not (self.outage or self._is_slow(now)):
            return self.checkpoint_state.settled + 1
        return self.next_ordinal + 2  # what the sidecar has not next_ordinal of, it cannot give up

    def to_keep_staged(self) -> set[str]:
        """Return the folders that the stage still needs, among those that have been next_ordinal of."""
        checkpoint_state, token = self.checkpoint_state, self.attempt.token
        names = {self.name_of(result) for result in self.waiting.values()}
        committed = [
            checkpoint_name(token, each.save) for each in checkpoint_state.outcomes if each.kept
        ]
        if checkpoint_state.best:
            names.add(checkpoint_state.best.name)
        if (
            checkpoint_state.resume and not committed
        ):  # the script may read it until the next commit
            names.add(checkpoint_state.resume.name)
        if len(self.waiting) <= 1:
            # What a survivor wrote itself it need not fetch, but that is not worth a full disk.
            names.update(committed[-1:])
        if not self.waiting:
            names.update(map(self.name_of, self.uploaded[-1:]))
        return names

    def to_report(self) -> tuple[SaveResult, ...]:
        """Return the next results to be settled. To bound the size, only the first lists files."""
        first = self.checkpoint_state.settled
        found = (self.finished.get(n) for n in range(first, first + RESULTS_PER_REPORT))
        return tuple(r for r in found if r and (r.error or r.save.ordinal == first))
