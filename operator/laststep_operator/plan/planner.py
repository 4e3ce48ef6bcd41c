"""`plan`: from what is, to what to do. Level-triggered, so a restarted operator needs no memory.

The status is the lasting truth about a job, and the attempt's record follows it. An attempt starts
in the store, and the status then says `Running`. It ends in the status, and only then in the store.
So a crash between the two writes is made good by the next pass, and nothing is counted twice.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from laststep_operator.api.commands import FORCE
from laststep_operator.api.names import JOB_LABEL
from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.plan import commands, edits, orphans
from laststep_operator.plan.actions import DeleteJob, Plan
from laststep_operator.plan.attempt import evictions, failure_policy, outcome, save_policy
from laststep_operator.plan.objects import JobView, Node, Pod
from laststep_operator.plan.pods import elastic, gang, placement, unresponsive
from laststep_operator.plan.pods.pod_set import PodSet, pod_set, spares
from laststep_operator.plan.preemption import fire_drill, handover, save_requests
from laststep_operator.plan.snapshot import JobSnapshot, moment
from laststep_operator.plan.status import (
    conditions,
    divergence,
    events,
    findings,
    goodput,
    lost_steps,
    message,
    stragglers,
    timeline,
    totals,
    training,
)
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import Attempt, Request

LOOK_AGAIN_SECONDS = 1.0
WAITING_SECONDS = 5.0
# For a finished job's pods to end by themselves, and so keep their logs.
WIND_UP_SECONDS = 30.0
REPORTS_PRUNED_AT_ONCE = 50


def plan(
    job: JobView,
    pods: Sequence[Pod],
    nodes: Mapping[str, Node],
    records: RecordCache,
    now: float,
    fresh_token: str,
) -> Plan:
    snapshot, status, edit = edits.review(JobSnapshot(job, pods, nodes, records, now, fresh_token))
    result = _Planner(snapshot, status).plan()
    edits.settle(snapshot, result, edit)
    return result


class _Planner:
    def __init__(self, snapshot: JobSnapshot, status: TrainingJobStatus) -> None:
        self.snapshot, self.spec, self.records = snapshot, snapshot.job.spec, snapshot.records
        self.result = Plan(status)
        self.pending: dict[str, Request | None] = {}
        self.nothing_to_force = False

    @property
    def status(self) -> TrainingJobStatus:
        return self.result.status

    def plan(self) -> Plan:
        snapshot = self.snapshot
        self.result.status = commands.retried(snapshot, self.status)
        was_finished = self.status.completion_time is not None
        if not was_finished:
            self._advance()
        if self.status.completion_time:
            self._wind_up(self.status.completion_time.timestamp())
        self.result.status = commands.settle(snapshot, self.status, self.nothing_to_force)
        self._describe_size()
        self._settle_placement()
        self.result.status = goodput.observe(
            snapshot, totals.observe(snapshot, self.status, self.pending)
        )
        if self.status.completion_time:
            self.result.status = lost_steps.confirm(snapshot, self.status)
        self._set(straggler=stragglers.find(snapshot, self.status))
        self.result.status = findings.observe(snapshot, self.status)
        self._set(observed_generation=snapshot.job.generation)
        self._condition("Valid", True, "Valid")
        self.result.status = conditions.with_phase_conditions(self.status, snapshot.now)
        if not was_finished:
            self.result.status = timeline.updated(snapshot, self.status, self.pending)
            self.result.events = list(events.events(snapshot, self.status, self.pending))
            self.result.events += message.events(snapshot, self.status, self.pending)
            self.result.events += [
                *divergence.events(self.status),
                *lost_steps.events(snapshot, self.status),
            ]
            self.result.events += placement.events(snapshot, self.status)
        # A finding can arrive after the job's end, and is then still worth its event.
        if not was_finished or self.status != snapshot.job.status:
            self.result.events += findings.events(self.status)
        fire_drill.carry_out(snapshot, self.result)
        return self.result

    def _advance(self) -> None:
        snapshot, attempt = self.snapshot, self.snapshot.attempt
        if self.status.start_time is None and not self.spec.suspend:
            self._set(start_time=moment(snapshot.now))
        if snapshot.deadline is not None and not snapshot.past_deadline:
            self._recheck(snapshot.deadline - snapshot.now)
        reachable = self.records.connected
        if refusal := snapshot.job.store_refusal:
            self._condition("StoreReachable", False, "OverShare", refusal)
        else:
            reason = "Connected" if reachable else "Unreachable"
            self._condition("StoreReachable", reachable, reason)
        if not reachable:
            # It says nothing about the workers, so nothing is concluded.
            if (
                snapshot.deadline is not None
                and snapshot.now > snapshot.deadline + snapshot.grace_seconds
            ):
                self._fail_for_deadline()
            self._recheck(WAITING_SECONDS if snapshot.past_deadline else None)
            return
        self.result.actions += orphans.deletions(snapshot)
        if self.records.attempt and not attempt:
            self._succeed_predecessor()
            return
        if attempt and attempt.number > self.status.attempts:
            self._set(phase="Running", attempts=attempt.number, next_attempt_time=None)
            self._condition("WorkersReady", True, "AllPresent")
        self.result.status = training.observe(snapshot, self.status)
        self.result.status = lost_steps.confirm(snapshot, self.status)
        self.result.status = conditions.with_save_conditions(snapshot, self.status)
        self.result.status = divergence.observe(snapshot, self.status)
        self._set(save_interval=save_policy.interval(snapshot, self.status)[1])
        if self.status.phase == "Running":
            self._supervise()
        if self.status.phase != "Running" and not self.status.completion_time:
            self._prepare()
        self._prune_reports()

    def _succeed_predecessor(self) -> None:
        """A job of the same name was deleted. Its last save is the one to resume."""
        theirs = [pod for pod in self.snapshot.all_pods if pod.uid not in self.snapshot.pods]
        if orphans.may_be_saving(theirs, self.records):
            self._set(message="waiting for the pods of an earlier job of this name to end")
        else:
            self.result.actions.append(orphans.forget(self.records))

    def _supervise(self) -> None:
        snapshot, attempt = self.snapshot, self.snapshot.attempt
        if attempt is None or attempt.number < self.status.attempts:
            # Either the store has lost the attempt, or our copy is behind and this write fails.
            self._close_attempt()
            return
        if attempt.stage == "ended":
            self._end(outcome.store_reset(snapshot))
            return
        extra = spares(snapshot, self.status, attempt, handover.is_possible(snapshot))
        self._set(next_resize_time=elastic.growth_time(snapshot, self.status, attempt, extra))
        self.pending = save_requests.wanted(snapshot, self.status, attempt, extra)
        self.result.relays = save_requests.relays(snapshot, self.pending)
        self._suspect([pod for pod in snapshot.members if pod])
        match outcome.judge(snapshot, attempt, self._request()):
            case AttemptEnd() as end:
                self._end(end)
            case Attempt() as ending:
                self._write_attempt(ending)
            case outcome.Wait(seconds):
                self._recheck(seconds)
                self.nothing_to_force = attempt.stage == "running"
                activity = message.activity(snapshot, attempt, self.pending[save_requests.NOTICE])
                awaited = message.message(snapshot, self.status, self.pending)
                self._set(message=awaited if awaited and attempt.stage == "running" else activity)
                # Ranks must agree on `every_steps`, so that changes only with a new attempt.
                current = save_policy.policy(snapshot, self.status)
                current = replace(current, every_steps=attempt.policy.every_steps)
                # The watchdog knows what it has learnt, and a rewrite goes to every worker.
                current = replace(current, longest_seconds=attempt.policy.longest_seconds)
                self._write_attempt(replace(attempt, policy=current))
                if not save_requests.is_irrevocable(snapshot, attempt):
                    self._tend_spares(extra)
                elif silent := {pod.worker for pod in unresponsive.silent_members(snapshot)}:
                    self.result.actions += [new for new in extra.create if new.worker in silent]
                self._recheck(unresponsive.seconds_to_answer(snapshot))

    def _request(self) -> Request | None:
        """Return the request that is to end the attempt. A forced handover switches at once."""
        forced = commands.pending(self.snapshot, self.status, FORCE)
        notice = self.pending[save_requests.NOTICE] if forced else None
        return save_requests.interruption(self.pending) or notice

    def _tend_spares(self, extra: PodSet) -> None:
        self.result.actions += [*extra.delete, *extra.create]
        self.result.status = placement.observe(self.snapshot, self.status, extra)
        # A new one must not go to a node that has died under another pod.
        self._suspect(list((self.snapshot.pods if extra.create else extra.chosen).values()))
        if extra.absent:
            self._recheck(WAITING_SECONDS)
        notice, growth = self.pending[save_requests.NOTICE], self.status.next_resize_time
        for due in notice and notice.switch_at, growth and growth.timestamp():
            if due and due > self.snapshot.now:
                self._recheck(due - self.snapshot.now)

    def _describe_size(self) -> None:
        attempt, running = self.snapshot.attempt, self.status.phase == "Running"
        self._set(selector=f"{JOB_LABEL}={self.snapshot.job.key.name}")
        if not running:
            self._set(workers=0, next_resize_time=None)
        elif attempt and attempt.members:
            self._set(workers=len(attempt.members))

    def _settle_placement(self) -> None:
        snapshot = self.snapshot
        self.result.status = placement.settle(snapshot, self.status)
        self.result.actions += gang.tidy(snapshot, self.status)
        self._recheck(placement.next_change(snapshot, self.status))
        self._recheck(gang.next_change(snapshot, self.status))

    def _end(self, end: AttemptEnd) -> None:
        end = evictions.classify(self.snapshot, self.status, end)
        self.result.status = failure_policy.after(self.snapshot, self.status, end)

    def _prepare(self) -> None:
        snapshot = self.snapshot
        if self.spec.suspend:
            self._set(phase="Suspended", message="suspended", start_time=None)
            self._close_attempt()
            live = (pod for pod in snapshot.pods.values() if not pod.deleting)
            self.result.actions += [snapshot.deletion(pod) for pod in live]
            return
        if snapshot.past_deadline:
            self._fail_for_deadline()
            return
        self._count_crash()
        if self.status.completion_time:
            return
        if self.status.phase == "Suspended":
            self._set(phase="Pending")
        closed = self._close_attempt()
        self._suspect(list(snapshot.pods.values()))
        workers = pod_set(snapshot, self.status)
        self.result.actions += workers.delete
        self.result.status = placement.observe(snapshot, self.status, workers)
        resting = self.status.next_attempt_time
        if resting and resting.timestamp() > snapshot.now:
            self._set(message=f"backing off after: {self.status.history[-1].message}")
            self._recheck(resting.timestamp() - snapshot.now)
            return
        self.result.actions += workers.create
        starters, wait = elastic.start(snapshot, self.status, workers)
        if wait or not starters:
            self._explain_wait(workers)
            self._recheck(wait or None)
        elif closed:
            self._start({worker: workers.chosen[worker] for worker in starters})

    def _count_crash(self) -> None:
        """A container that cannot even start its launcher must not be replaced for ever."""
        if elastic.has_enough_pods(self.snapshot):
            return
        history = self.status.history
        counted_until = history[-1].time.timestamp() if history else -1
        for pod in self.snapshot.pods.values():
            if self.snapshot.has_crashed(pod) and int(pod.created) > counted_until:
                self._end(outcome.container_failure(self.snapshot, pod, self.status.attempts + 1))
                return

    def _explain_wait(self, workers: PodSet) -> None:
        self._recheck(WAITING_SECONDS)
        reason, message = conditions.why_waiting(self.snapshot, self.status, workers)
        self._condition("WorkersReady", False, reason, message)
        self._set(message=message)
        if reason != "Starting":
            self._set(phase="Pending")

    def _start(self, members: Mapping[int, Pod]) -> None:
        snapshot, first = self.snapshot, members[min(members)]
        launcher = self.records.reports[first.uid].launcher
        assert launcher and first.ip
        attempt = Attempt(
            job_uid=snapshot.job.uid,
            number=self.status.attempts + 1,
            token=snapshot.fresh_token,
            stage="running",
            members=tuple(pod.uid for pod in members.values()),
            workers=tuple(members) if max(members) >= len(members) else (),
            revision=self.spec.revision,
            ranks_per_worker=self.spec.ranks,
            per_worker=self.spec.per_worker,
            master_address=first.ip,
            master_port=launcher.port,
            policy=save_policy.policy(snapshot, self.status),
            must_resume=self.status.last_checkpoint is not None,
        )
        self._write_attempt(attempt)

    def _close_attempt(self, exit_code: int | None = None) -> bool:
        """Take the token away and stop the ranks. Returns whether the store shows that already."""
        snapshot, attempt = self.snapshot, self.snapshot.attempt
        begun = self.status.attempts > 0 or any(
            report.token for uid, report in self.records.reports.items() if uid in snapshot.pods
        )
        if attempt is None and not begun and exit_code is None:
            return True
        if attempt is None or attempt.number < self.status.attempts:
            # The store has lost it. Any new token stops the ranks of the old one.
            attempt = Attempt(snapshot.job.uid, self.status.attempts, snapshot.fresh_token, "ended")
        ended = replace(
            attempt,
            stage="ended",
            ending_since=attempt.ending_since or snapshot.now,
            linger_seconds=0.0,
            exit_code=exit_code,
        )
        return not self._write_attempt(ended)

    def _write_attempt(self, attempt: Attempt) -> bool:
        """Returns whether there was anything to write."""
        token = None if attempt.stage == "ended" else attempt.token.encode()
        if attempt == self.records.attempt and token == self.records.raw.get(keys.TOKEN):
            return False
        transaction = self.records.transaction().swap(keys.ATTEMPT, attempt)
        if token is None:
            transaction.delete(keys.TOKEN)
        else:
            transaction.put(keys.TOKEN, token)
        self.result.actions.append(transaction)
        return True

    def _fail_for_deadline(self) -> None:
        why = f"it ran for longer than activeDeadlineSeconds ({self.spec.active_deadline_seconds})"
        self.result.status = failure_policy.finish(self.snapshot, self.status, "Failed", why)

    def _wind_up(self, finished_at: float) -> None:
        """Free the GPUs, keep the logs where that can be done, and delete the job in due time."""
        snapshot = self.snapshot
        ttl = self.spec.ttl_seconds_after_finished
        if ttl is not None and snapshot.now >= finished_at + ttl:
            self.result.actions.append(DeleteJob())
        elif ttl is not None:
            self._recheck(finished_at + ttl - snapshot.now)
        live = [pod for pod in snapshot.pods.values() if not pod.finished]
        left = finished_at + WIND_UP_SECONDS - snapshot.now
        for pod in live:
            if pod.deleting:
                continue
            if left <= 0 or pod.node is None or pod.blocker:
                self.result.actions.append(snapshot.deletion(pod))
            else:
                self._recheck(left)
        if not self.records.connected or (self.records.attempt and not snapshot.attempt):
            return
        if live or keys.TOKEN in self.records.raw:
            self._close_attempt(exit_code=0 if self.status.phase == "Succeeded" else 1)
        elif self.records.reports and not self.records.alive:
            transaction = self.records.transaction().delete(keys.REPORTS, prefix=True)
            self.result.actions.append(transaction.delete(keys.STEPS, prefix=True))

    def _prune_reports(self) -> None:
        snapshot = self.snapshot
        needed = {
            *snapshot.pods,
            *self.records.alive,
            *(snapshot.attempt.members if snapshot.attempt else ()),
        }
        if stale := [uid for uid in self.records.reports if uid not in needed]:
            transaction = self.records.transaction()
            for uid in stale[:REPORTS_PRUNED_AT_ONCE]:
                transaction.absent(keys.ALIVE + uid).delete(keys.REPORTS + uid)
            self.result.actions.append(transaction)

    def _suspect(self, pods: Sequence[Pod]) -> None:
        for pod in pods:
            if pod.node and not pod.termination and self.snapshot.has_lapsed(pod.uid):
                self.result.suspect_nodes.add(pod.node)
                self._recheck(LOOK_AGAIN_SECONDS)

    def _set(self, **fields: Any) -> None:
        if any(getattr(self.status, name) != value for name, value in fields.items()):
            self.result.status = self.status.model_copy(update=fields)

    def _condition(self, type: str, holds: bool, reason: str, message: str = "") -> None:
        self.result.status = conditions.with_condition(
            self.status, self.snapshot.now, type, holds, reason, message
        )

    def _recheck(self, seconds: float | None) -> None:
        if seconds is not None:
            self.result.recheck_seconds = min(seconds, self.result.recheck_seconds or seconds)
