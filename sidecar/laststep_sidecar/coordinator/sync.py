"""Runs the coordinator's two tasks that need only the store: sync rounds and the hang watchdog."""

from dataclasses import replace

from laststep_sidecar.context import Context
from laststep_sidecar.coordinator.checkpoints import protection
from laststep_sidecar.coordinator.rounds import RoundInputs, has_unanswered_sigterm, next_rounds
from laststep_sidecar.coordinator.schedule import TypicalStep
from laststep_sidecar.coordinator.watchdog import Watchdog
from laststep_sidecar.stopwatch import Stopwatch
from laststep_store.schema import keys
from laststep_store.schema.records import ROUND_SECONDS_BUCKETS, Attempt, Rounds, WatchdogState


class SyncCoordinator:
    """Provides the coordinator's tasks that hold sync rounds and that watch for hangs.

    `rounds.py` and `watchdog.py` make the decisions. This class gives them the job's records and
    the time, and writes their results to the store.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._unchanged, self._unsaved, self._terminating = Stopwatch(), Stopwatch(), Stopwatch()
        self._typical_step = TypicalStep()
        self._watchdog = Watchdog()
        self._watchdog_state = WatchdogState("")

    async def run_rounds(self) -> None:
        """Opens, decides or aborts a sync round or the start barrier, if one of those is due.

        `next_rounds` chooses the action, and this task writes it to the store by compare-and-swap.
        """
        context, records = self._context, self._context.records
        attempt = context.worker.active
        if attempt is None or attempt.stage != "running":
            return
        earlier = records.latest_rounds or Rounds("")
        rounds = records.rounds or Rounds(
            attempt.token, answered=earlier.answered, latency=earlier.latency
        )
        now = context.clock.monotonic()
        newest = max((commit.sequence for commit in records.commits.values()), default=0)
        saved = (rounds.token, rounds.gate, newest, [d for d in rounds.decisions if d.saves])
        reports, requests = records.member_reports(), list(records.requests.values())
        terminating = rounds.token, has_unanswered_sigterm(attempt, reports, requests)
        self._typical_step.observe(reports)
        inputs = RoundInputs(
            attempt=attempt,
            checkpoint_state=records.checkpoint_state,
            reports=reports,
            requests=requests,
            all_alive=self._all_alive(attempt),
            seconds_unchanged=self._unchanged.read((rounds.token, rounds.version), now),
            seconds_unsaved=self._unsaved.read(saved, now),
            time=context.clock.time(),
            seconds_terminating=self._terminating.read(terminating, now),
            step_seconds=self._typical_step.seconds,
        )
        may_copy = rounds.open or any(report.frequent for report in reports[:1])
        if may_copy and protection.is_enabled(attempt, records):
            inputs = replace(
                inputs,
                leaving=protection.leaving_node_ranks(attempt, records),
                # Only a decision reads this, and it takes a pass over all pods.
                needs_storage=rounds.open and not protection.is_within_reach(attempt, records),
                protect_seconds=records.save_metrics.last_protect_seconds,
            )
        if (following := next_rounds(rounds, inputs)) is not rounds:
            latency = rounds.latency
            if following.closed > rounds.closed and not following.aborts:
                latency = latency.observe(inputs.seconds_unchanged, ROUND_SECONDS_BUCKETS)
            following = replace(following, version=rounds.version + 1, latency=latency)
            transaction = records.transaction(attempt.token).swap(keys.ROUNDS, following)
            await transaction.commit(context.store)

    async def watch_for_hangs(self) -> None:
        """Checks whether the ranks have hung, and writes the watchdog's findings to the store."""
        context, records = self._context, self._context.records
        attempt = records.attempt
        if attempt is None or attempt.stage != "running":
            return
        if self._watchdog_state.token != attempt.token:
            self._watchdog, self._watchdog_state = (
                Watchdog(),
                records.watchdog_state or WatchdogState(attempt.token),
            )
        # Ranks that wait for a checkpoint to be fetched and verified are not hung.
        verifying = records.checkpoint_state is None or not records.checkpoint_state.ready
        blind = verifying or context.worker.active is None or not self._all_alive(attempt)
        self._watchdog_state = self._watchdog.look(
            self._watchdog_state,
            attempt,
            records.member_reports(),
            blind,
            context.clock.monotonic(),
        )
        if not blind and self._watchdog_state != (
            records.watchdog_state or WatchdogState(attempt.token)
        ):
            transaction = records.transaction(attempt.token).swap(
                keys.WATCHDOG_STATE, self._watchdog_state
            )
            await transaction.commit(context.store)

    def _all_alive(self, attempt: Attempt) -> bool:
        """Returns whether every member's sidecar holds its etcd lease."""
        return self._context.records.alive.issuperset(attempt.members)
