"""One worker's state: statuses and records go in, orders and a report come out. No I/O."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from laststep_common.protocol import messages
from laststep_common.protocol.merging import distinct_edits, earliest_differences, merge_measures
from laststep_common.protocol.messages import (
    TERMINATED,
    Difference,
    Hello,
    LauncherOrders,
    LauncherStatus,
    Measures,
    RankOrders,
    RankStatus,
    SaveResult,
    Vote,
)
from laststep_sidecar import results
from laststep_sidecar.coordinator import watchdog
from laststep_sidecar.worker.repeats import RepeatChecker
from laststep_sidecar.worker.step_rate import StepRate
from laststep_sidecar.worker.uploads.queue import UploadQueue
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import (
    Attempt,
    Best,
    CheckpointState,
    Report,
    Rounds,
    VerifyResult,
    in_object_storage,
)

MAX_DECLARED_BY_WORKER = 1024


@dataclass(frozen=True)
class Identity:
    pod_uid: str
    worker: int
    """As in the pod's name. See `Worker.node_rank`."""


class Worker:
    def __init__(self, identity: Identity, records: RecordCache) -> None:
        self.identity, self.records = identity, records
        self.launcher: LauncherStatus | None = None
        self.attached = False
        self.published: Report | None = None
        """The last report that the store is known to have."""
        self.hold_at: int | None = None
        self.attempt: Attempt | None = None
        """The last one seen. A store that loses it is no reason to stop the ranks."""
        self.previous_queue: UploadQueue | None = None
        """An ended attempt's, while its last save may still be uploaded for this one to adopt."""
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.ranks: dict[int, RankStatus] = {}
        self.findings: VerifyResult | None = None
        self.repeats = RepeatChecker()
        self.queue: UploadQueue | None = None
        """Only for a member of an attempt that saves to object storage."""
        self.staged_best: str | None = None
        self.storage_errors: dict[str, str] = {}
        self.rewound = False
        self._version = 0
        self._orders: RankOrders | None = None
        self._pace = StepRate()

    @property
    def active(self) -> Attempt | None:
        """The attempt, while this worker is part of it and may act on the records."""
        attempt = self.records.attempt
        usable = self.records.connected and not self.rewound
        return attempt if usable and attempt and self._is_member(attempt) else None

    def outputs(self) -> tuple[object, ...]:
        """What duties leave here for other duties, and for orders, to act on."""
        said = self.published.launcher if self.published else None
        uploads = [each and each.changes for each in (self.queue, self.previous_queue)]
        return said, self.findings, self.staged_best, self.repeats.earlier, *uploads

    def is_in(self, attempt: Attempt) -> bool:
        """After an `await`: whether it is still that attempt."""
        return self.attempt is not None and self.attempt.token == attempt.token

    @property
    def _is_remote(self) -> bool:
        path = self.attempt.policy.path if self.attempt else None
        return path is not None and in_object_storage(path)

    @property
    def bucket_outage(self) -> str | None:
        """Why the job's bucket cannot be used just now."""
        queue = self.previous_queue or self.queue
        return queue.outage if queue else None

    def has_unstored_steps(self) -> bool:
        """Return whether its ranks have recorded steps that would be lost with this pod."""
        attempt, checkpoint_state = self.attempt, self.records.checkpoint_state
        return attempt is not None and bool(
            self.repeats.unstored(attempt, checkpoint_state, self.ranks)
        )

    def merged_results(self) -> tuple[tuple[SaveResult, ...], str | None]:
        """Return the results that all of its ranks have, and how they differ about a save."""
        if self.attempt is None or len(self.ranks) < self.attempt.ranks_per_worker:
            return (), None
        return _merge_results([self.ranks[rank] for rank in sorted(self.ranks)])

    def _is_member(self, attempt: Attempt) -> bool:
        return self.node_rank_in(attempt) is not None

    def node_rank_in(self, attempt: Attempt) -> int | None:
        """It sets the ranks. In a job that goes on smaller, workers move up to close the gaps."""
        uid, index = self.identity.pod_uid, self.identity.worker
        if attempt.members[index : index + 1] == (uid,):
            return index
        return attempt.members.index(uid) if uid in attempt.members else None

    @property
    def node_rank(self) -> int:
        """In the last attempt seen; for a pod outside it, the one that it would have in full."""
        node_rank = self.node_rank_in(self.attempt) if self.attempt else None
        return self.identity.worker if node_rank is None else node_rank

    def observe_records(self) -> None:
        attempt = self.records.attempt
        if attempt is None:
            return
        if self.attempt and attempt.token != self.attempt.token:
            older = attempt.job_uid == self.attempt.job_uid and attempt.number < self.attempt.number
            if older and attempt.stage != "ended":
                self.rewound = True
                return
            if self.queue and self.queue.checkpoint_state.ready:
                self.previous_queue, self.queue.is_over = self.queue, True
            self._forget_attempt()
        self.attempt = attempt
        self._update_queues(attempt)
        self._check_version(self._version)
        self._check_launcher_version()
        self._version = max(self._version, self._stored_version())

    def _update_queues(self, attempt: Attempt) -> None:
        node_rank = self.node_rank_in(attempt)
        if node_rank is not None and self._is_remote:
            self.queue = self.queue or UploadQueue(attempt, node_rank)
            self.queue.observe_records(
                attempt, self.records.checkpoint_state, self.records.upload_advice
            )
        # Once there is a ledger, the coordinator has looked for saves to adopt.
        if (earlier := self.previous_queue) and (
            node_rank is None
            or self.records.checkpoint_state
            or earlier.attempt.job_uid != attempt.job_uid
        ):
            self.previous_queue = None

    def _stored_version(self) -> int:
        return sum(
            record.version
            for record in (self.records.rounds, self.records.checkpoint_state)
            if record
        )

    def _check_version(self, known: int) -> None:
        if self.records.attempt is not None and known > self._stored_version():
            self.rewound = True

    def knows(self, hello: Hello) -> bool:
        """Whether there is an answer to this `Hello` yet."""
        return hello.rank is None or self.attempt is not None

    def refusal(self, hello: Hello) -> str | None:
        if hello.version != messages.VERSION:
            return (
                f"this laststep library speaks protocol {hello.version} and the sidecar speaks "
                f"{messages.VERSION}: use the library that the job provides"
            )
        if hello.rank is None:
            return None
        if self.attempt is None or hello.token != self.attempt.token:
            return "this process belongs to an attempt that is over"
        count = self.attempt.ranks_per_worker
        first = self.node_rank * count
        if not first <= hello.rank < first + count:
            return (
                f"RANK is {hello.rank}, but worker {self.identity.worker} runs ranks {first} to "
                f"{first + count - 1}: set spec.ranksPerWorker to the number of processes that "
                f"the command starts"
            )
        rounds = self.records.rounds
        if not hello.returning and (hello.rank in self.ranks or (rounds and rounds.gate == "open")):
            return f"rank {hello.rank} has already joined: call laststep.join() once in each rank"
        return None

    def observe_launcher(self, status: LauncherStatus) -> None:
        self.launcher, self.attached = status, True
        self._check_launcher_version()

    def _check_launcher_version(self) -> None:
        if self.launcher and self.attempt and self.launcher.token == self.attempt.token:
            self._check_version(self.launcher.heard)

    def observe_rank(self, hello: Hello, status: RankStatus, now: float) -> None:
        if self.attempt is None or hello.token != self.attempt.token or hello.rank is None:
            return
        self.ranks[hello.rank] = status
        self._check_version(status.heard)
        if (step := self._step()) is not None:
            self._pace.observe(step, now)

    def _step(self) -> int | None:
        return max((status.step for status in self.ranks.values() if status.begun), default=None)

    def rank_orders(self, token: str, local: Callable[[str], str], now: float) -> RankOrders | None:
        """`None`: the last orders stand."""
        attempt = self.active
        if self.attempt is None or self.attempt.token != token:
            return None
        heard = {str(rank): s.findings for rank, s in self.ranks.items() if s.findings}
        queue = self.queue
        allowed = queue.saves_allowed(now, store_is_up=bool(attempt)) if queue else None
        first = queue.next_ordinal if queue else 0
        if attempt is None:
            return self._orders and replace(
                self._orders, saves_allowed=allowed, results_from=first, findings_heard=heard
            )
        rounds = self.records.rounds or Rounds(token)
        checkpoint_state = self.records.checkpoint_state or CheckpointState(token)
        policy, gate = attempt.policy, rounds.gate
        if gate == "unknown":
            if not any(status.begun for status in self.ranks.values()):
                return None
            gate = "open"
        self._orders = RankOrders(
            version=self._stored_version(),
            gate=gate,
            run=checkpoint_state.run(attempt),
            directory=local(policy.path) if policy.path else None,
            url=policy.path,
            resume=checkpoint_state.resume if gate == "open" else None,
            resume_directory=local(checkpoint_state.resume.root)
            if checkpoint_state.resume and checkpoint_state.resume.root
            else None,
            every_steps=policy.every_steps,
            save_timeout=watchdog.background_save_timeout(policy, checkpoint_state),
            open_round=rounds.closed + 1 if rounds.open else None,
            closed_rounds=rounds.closed,
            decisions=rounds.decisions,
            settled_saves=checkpoint_state.settled,
            saves_allowed=allowed,
            results_from=first,
            save_error=checkpoint_state.last.error if checkpoint_state.last else None,
            best=checkpoint_state.best,
            best_is_remote=self._must_wait_for_best(checkpoint_state),
            hold_at=self.hold_at,
            best_metric=_best_metric(policy.best),
            best_mode=policy.best.mode if policy.best else "min",
            findings_heard=heard,
            origin=checkpoint_state.origin,
            keep=policy.keep,
            pinned_steps=policy.pinned_steps,
            ranks_per_worker=attempt.ranks_per_worker,
        )
        return self._orders

    def _must_wait_for_best(self, checkpoint_state: CheckpointState) -> bool:
        if (
            self._is_remote
            and checkpoint_state.best
            and checkpoint_state.best.name != self.staged_best
        ):
            return True
        # Within the loop a script mostly wants its metrics, which is not worth reading it for.
        return bool(checkpoint_state.unaudited_best) and (
            self._is_remote or checkpoint_state.loop_has_ended
        )

    def launcher_orders(self, local: Callable[[str], str]) -> LauncherOrders | None:
        """`None`: the last orders stand."""
        attempt, launcher = self.attempt, self.launcher
        if launcher is None:
            return None
        if launcher.terminating and not launcher.running and self._has_said_all():
            succeeded = attempt is not None and attempt.exit_code == 0
            return LauncherOrders(launcher.token, exit_code=0 if succeeded else TERMINATED)
        if attempt is None:
            return None
        if attempt.stage != "running" or not self._is_member(attempt):
            return LauncherOrders(
                attempt.token,
                linger_seconds=attempt.linger_seconds,
                dump_stacks=attempt.dump_stacks,
                exit_code=attempt.exit_code,
            )
        directory = local(attempt.policy.path) if attempt.policy.path else None
        signal = attempt.policy.notice_signal if self._must_signal(launcher) else None
        return LauncherOrders(
            attempt.token,
            attempt.launch(self.node_rank, directory),
            signal,
            version=self._version,
        )

    def _has_said_all(self) -> bool:
        said = self.published is not None and self.published.launcher == self.launcher
        return said or not self.records.connected

    def _must_signal(self, launcher: LauncherStatus) -> bool:
        gate = self.records.rounds.gate if self.records.rounds else "closed"
        # Without the coordinator too: while none of our ranks has joined, no rank has begun.
        return gate == "dismissed" or (gate == "closed" and launcher.terminating and not self.ranks)

    def report(self, now: float) -> Report:
        attempt = self.attempt
        if attempt is None:
            return Report(self.launcher, self.attached)
        statuses = [self.ranks[rank] for rank in sorted(self.ranks)]
        everyone = len(statuses) == attempt.ranks_per_worker
        stops = [status.stop for status in statuses if status.stop]
        merged, conflict = self.merged_results()
        if self._is_remote:
            merged = self.queue.to_report() if self.queue else ()
        not_finite = {k: v for s in reversed(statuses) for k, v in s.not_finite_metrics.items()}
        # Ranks that wait for a bucket do not hang, and a restart would lose what they hold.
        held_up = self.bucket_outage and any(status.activity == "save" for status in statuses)
        metrics = {k: v for status in reversed(statuses) for k, v in status.metrics.items()}
        unaudited = (
            self.records.checkpoint_state.unaudited_best if self.records.checkpoint_state else None
        )
        return Report(
            launcher=self.launcher,
            attached=self.attached,
            token=attempt.token,
            joined=len(statuses),
            step=self._step(),
            step_seconds=self._pace.step_seconds,
            stalled=self._pace.stalled(now),
            activities=tuple(sorted({status.activity for status in statuses})),
            beat=sum(status.beat for status in statuses),
            waiting=bool(held_up)
            or any(s.waiting or (s.wants and s.wants == unaudited) for s in statuses),
            vote=_vote(statuses) if everyone else None,
            stop=min(stops, key=lambda stop: stop.step, default=None),
            saves_begun=max((status.saves_begun for status in statuses), default=0),
            results=merged,
            ended_at=tuple(sorted({s.ended_at for s in statuses if s.ended_at is not None})),
            conflict=conflict,
            findings=self.findings,
            wants=tuple(sorted({status.wants for status in statuses if status.wants})),
            storage_error=self.bucket_outage or next(iter(self.storage_errors.values()), None),
            ending=attempt.stage != "running",
            rewound=self.rewound,
            metrics=dict(itertools.islice(metrics.items(), messages.MAX_METRICS)),
            train_state=statuses[0].train_state if statuses and self.node_rank == 0 else {},
            measures=merge_measures([status.measures for status in statuses]),
            edits=distinct_edits(edit for status in statuses for edit in status.edits),
            differences=self._differences(),
            saves_unasked=everyone and all(status.saves_unasked for status in statuses),
            not_finite_metrics=dict(itertools.islice(not_finite.items(), messages.MAX_METRICS)),
            uploading=self.previous_queue.attempt.token if self.previous_queue else None,
        )

    def _differences(self) -> tuple[Difference, ...]:
        return earliest_differences(
            replace(difference, rank=rank)
            for rank, status in self.ranks.items()
            for difference in (*status.differences, *self.repeats.differences(rank, status))
        )


def without_progress(report: Report) -> Report:
    """What others act on. A change in the rest can wait a moment."""
    return replace(
        report,
        step=None,
        step_seconds=None,
        activities=(),
        beat=0,
        waiting=False,
        saves_begun=0,
        metrics={},
        not_finite_metrics={},
        train_state={},
        measures=Measures(),
    )


def _best_metric(best: Best | None) -> str | None:
    """A sidecar that does not know the mode tells as little as one that is too old to tell."""
    if best is None:
        return ""
    return None if best.mode == "unknown" else best.metric


def _vote(statuses: list[RankStatus]) -> Vote | None:
    votes = [status.vote for status in statuses if status.vote]
    if len(votes) < len(statuses) or len({vote.round for vote in votes}) > 1:
        return None
    return max(votes, key=lambda vote: vote.fence)


def _merge_results(statuses: list[RankStatus]) -> tuple[tuple[SaveResult, ...], str | None]:
    merged = []
    for ordinal in sorted({r.save.ordinal for status in statuses for r in status.results}):
        try:
            result = results.merge([results.find(status.results, ordinal) for status in statuses])
        except results.Conflict as conflict:
            return (), str(conflict)
        if result:
            # The rest are read again for their checksums, which keeps the record small.
            merged.append(replace(result, files=result.files[:MAX_DECLARED_BY_WORKER]))
    return tuple(merged), None
