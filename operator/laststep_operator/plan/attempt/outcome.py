"""Decides when an attempt is over, and why.

The cause is the first one, whatever the exit codes: the survivors of a lost peer exit 1, and may do
so before the loss is known. So an attempt is never judged on an exit alone. It first goes through
the stage `ending`, in which every worker must either answer or be found lost.

A request ends an attempt only once its save is committed. After a save that failed, the ranks train
on and the coordinator tries again, until a worker is gone or a person forces the end.
"""

import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from laststep_common.protocol.messages import (
    INTERRUPTED_EXIT_CODE,
    MAX_LOG_LENGTH,
    Exit,
    LauncherStatus,
    Reason,
)
from laststep_operator.api.commands import FORCE, STOP
from laststep_operator.api.status import AttemptEnd, Cause
from laststep_operator.plan import commands, formatting, progress
from laststep_operator.plan.attempt import finite_checkpoints, restart_timeout
from laststep_operator.plan.objects import Pod
from laststep_operator.plan.pods.unresponsive import ANSWER_SECONDS
from laststep_operator.plan.snapshot import JobSnapshot, moment
from laststep_store.schema.records import Attempt, CheckpointState, Hang, Request

# For an interrupted script's `finally` blocks.
CLEAN_UP_SECONDS = 10.0
# For a rank that has raised to exit by itself, after the peers that it brought down.
LINGER_SECONDS = 2.0
TIDY_SECONDS = 600.0
RESTART_CAUSE = "a restart was asked for"

_CAUSES: dict[Reason, Cause] = {
    "preemption": "Preempted",
    "suspend": "Suspended",
    "resize": "Resized",
    "stop": "DeadlineExceeded",
}


@dataclass(frozen=True)
class Wait:
    seconds: float | None = None


def judge(
    snapshot: JobSnapshot, attempt: Attempt, request: Request | None
) -> AttemptEnd | Attempt | Wait:
    """The end; or the attempt's record, changed to say that it is ending; or neither yet."""
    return _Judge(snapshot, attempt, request).verdict()


def store_reset(snapshot: JobSnapshot) -> AttemptEnd:
    return AttemptEnd(
        attempt=snapshot.job.status.attempts,
        cause="StoreReset",
        message="the store was wiped or restored",
        time=moment(snapshot.now),
        step=snapshot.job.status.step,
    )


def container_failure(snapshot: JobSnapshot, pod: Pod, attempt: int) -> AttemptEnd:
    """The trainer's container ended, and took the launcher with it."""
    assert pod.termination
    code, reason = pod.termination.exit_code, pod.termination.reason
    how = ", ".join(filter(None, [reason, "" if code is None else f"exit code {code}"]))
    return AttemptEnd(
        attempt=attempt,
        cause=_cause_of_exit(snapshot, code),
        message=f"the pod of {formatting.place(pod.worker, pod.node)} ended ({how})",
        time=moment(snapshot.now),
        worker=pod.worker,
        node=pod.node,
        exit_code=code,
        signal="OOMKilled" if reason == "OOMKilled" else None,
        log=pod.termination.message[-MAX_LOG_LENGTH:] or None,
    )


def _cause_of_exit(snapshot: JobSnapshot, code: int | None) -> Cause:
    codes = snapshot.job.spec.exit_codes
    return "Fatal" if code in codes.fatal else "FreeExit" if code in codes.free else "RankFailed"


class _Judge:
    def __init__(self, snapshot: JobSnapshot, attempt: Attempt, request: Request | None) -> None:
        self.snapshot, self.attempt, self.request = snapshot, attempt, request
        self.checkpoint_state = snapshot.records.checkpoint_state or CheckpointState(attempt.token)
        self.gate = snapshot.records.rounds.gate if snapshot.records.rounds else "closed"
        self.hang = (
            snapshot.records.watchdog_state.hang if snapshot.records.watchdog_state else None
        )
        self.launchers: list[LauncherStatus | None] = [
            report.launcher if report.launcher and report.launcher.token == attempt.token else None
            for report in snapshot.reports
        ]
        self.exits = [
            (worker, exit)
            for worker, launcher in enumerate(self.launchers)
            for exit in (launcher.exits if launcher else ())
        ]
        self.advancing = any(
            uid in snapshot.records.alive and report.step is not None and not report.stalled
            for uid, report in zip(attempt.members, snapshot.reports, strict=True)
        )
        self.gone = [worker for worker in range(len(attempt.members)) if self._is_gone(worker)]
        self.signalled = any(launcher and launcher.signalled for launcher in self.launchers)
        last = self.checkpoint_state.last
        # Ranks of an earlier release exit even if the save has failed.
        has_left = any(exit.code == INTERRUPTED_EXIT_CODE for _, exit in self.exits)
        is_over = last is not None and last.save.interrupts and (not last.error or has_left)
        self.interrupted = last if is_over else None
        self.forced = self._is_forced()

    def verdict(self) -> AttemptEnd | Attempt | Wait:
        if any(report.rewound for report in self.snapshot.reports):
            return store_reset(self.snapshot)
        if self._all_succeeded():
            since = max(exit.time for _, exit in self.exits)
            return self._await_tidy(since) or self._completion()
        if self.checkpoint_state.fatal:
            return self._end("Fatal", self.checkpoint_state.fatal)
        if self.interrupted:
            return self._after_interruption(self.interrupted.save.reason, self.interrupted.time)
        if self.attempt.stage == "ending":
            return self._once_all_have_answered()
        if self.forced:
            return self._begin_ending()
        if self.signalled or self.gate == "dismissed":
            return self._after_signal()
        return self._while_running()

    def _completion(self) -> AttemptEnd:
        if problem := finite_checkpoints.problem(self.snapshot):
            remedy = finite_checkpoints.remedy(self.snapshot)
            return self._end("Fatal", f"training has ended, but {problem}. {remedy}")
        return self._end("Completed", "all ranks finished")

    def _while_running(self) -> Attempt | Wait:
        failures = self._failures()
        if self.gone or failures or self.hang:
            raised = bool(failures) and not self.gone and all(e.code > 0 for _, e in failures)
            return self._begin_ending(
                linger_seconds=LINGER_SECONDS if raised else 0.0,
                # Ranks that NCCL aborts have timed out on another, which is still hanging.
                dump_stacks=not self.gone and all(e.code == -signal.SIGABRT for _, e in failures),
                for_failure=bool(failures) and not self.gone,
            )
        if self.request and (deadline := self._deadline(self.request)) is not None:
            left = deadline - self.snapshot.now
            return Wait(left) if left > 0 else self._begin_ending()
        return Wait()

    def _deadline(self, request: Request) -> float | None:
        """Return when the attempt is ended without the request's save, if it ever is."""
        if request.reason == "stop":
            return request.since + self.snapshot.grace_seconds
        if RESTART_CAUSE in request.causes and not self.advancing:
            return restart_timeout.deadline(self.snapshot, request)
        return None

    def _is_forced(self) -> bool:
        """Return whether the attempt waits for a save, and a person has said to do without it."""
        snapshot, status = self.snapshot, self.snapshot.job.status
        if not commands.pending(snapshot, status, FORCE):
            return False
        stopping = commands.pending(snapshot, status, STOP) and not progress.has_committed_end(
            snapshot
        )
        return bool(self.request or stopping or progress.awaits_final_save(snapshot))

    def _begin_ending(self, **how: Any) -> Attempt:
        return replace(self.attempt, stage="ending", ending_since=self.snapshot.now, **how)

    def _after_interruption(self, reason: Reason, since: float) -> AttemptEnd | Wait:
        if reason != "preemption":  # the save may have taken its reason from a stop
            withdrawn: Reason = "manual" if reason == "stop" else reason
            reason = self.request.reason if self.request else withdrawn
        left = since + CLEAN_UP_SECONDS - self.snapshot.now
        if 0 < left <= 2 * CLEAN_UP_SECONDS and not self._all_stopped():
            return Wait(left)
        # The next attempt can take the missing checksums, and no time is lost on them.
        hurried = reason in ("preemption", "resize")
        return (not hurried and self._await_tidy(since)) or self._interruption(reason)

    def _after_signal(self) -> AttemptEnd | Attempt | Wait:
        """Ranks that never join save by themselves, and have the grace period for it."""
        grace = self.snapshot.grace_seconds
        if self._all_stopped() or any(not self._has_stopped(worker) for worker in self.gone):
            return self._interruption(self.request.reason if self.request else "preemption")
        if self.request is None:  # its pod has gone, and nothing else would keep the time
            return self._begin_ending(linger_seconds=grace) if self.gone else Wait()
        left = self.request.since + grace - self.snapshot.now
        return Wait(left) if left > 0 else self._interruption(self.request.reason)

    def _once_all_have_answered(self) -> AttemptEnd | Wait:
        patience = self.attempt.linger_seconds + ANSWER_SECONDS
        left = (self.attempt.ending_since or 0) + patience - self.snapshot.now
        silent = [
            worker
            for worker, report in enumerate(self.snapshot.reports)
            if worker not in self.gone
            and not (report.ending and report.attached and self._has_stopped(worker))
        ]
        if silent and left > 0:
            return Wait(left)
        if self.request:
            return self._interruption(self.request.reason)
        if self.forced:
            return self._end("Fatal", f"the final save was given up by force{self._last_error()}")
        if any(map(self.snapshot.got_sigterm, self.attempt.members)):
            return self._interruption("preemption")
        crashed = [pod for pod in self.snapshot.members if pod and self.snapshot.has_crashed(pod)]
        if lost := [worker for worker in self.gone if self.snapshot.members[worker] not in crashed]:
            return self._loss(lost[0])
        if crashed:
            return self._with_steps(
                container_failure(self.snapshot, crashed[0], self.attempt.number)
            )
        if self.hang and self.attempt.dump_stacks:
            return self._hang(self.hang)
        if self.attempt.for_failure and (failures := self._failures()):
            return self._failure(*min(failures, key=lambda failure: _innocence(failure[1])))
        return self._loss(silent[0] if silent else None)

    def _is_gone(self, position: int) -> bool:
        snapshot, pod = self.snapshot, self.snapshot.members[position]
        alive = self.attempt.members[position] in snapshot.records.alive
        if pod is None:
            # A pod that was deleted by force may still be saving.
            return not (alive and snapshot.reports[position].attached and self.advancing)
        if pod.termination:
            return True
        if self.attempt.stage == "ending":
            return not alive
        return snapshot.is_on_dead_node(pod) and not self.advancing

    def _has_stopped(self, position: int) -> bool:
        launcher = self.launchers[position]
        return launcher is not None and not launcher.running

    def _all_stopped(self) -> bool:
        return all(w in self.gone or self._has_stopped(w) for w in range(len(self.launchers)))

    def _all_succeeded(self) -> bool:
        exited = all(each and each.exits and not each.running for each in self.launchers)
        if not exited or self.signalled or self.interrupted:
            return False
        return not self._failures() and not any(exit.code for _, exit in self.exits)

    def _failures(self) -> list[tuple[int, Exit]]:
        unfinished = self.gate == "open" and not progress.has_committed_end(self.snapshot)
        return [
            (w, exit) for w, exit in self.exits if not exit.ordered and (exit.code or unfinished)
        ]

    def _await_tidy(self, since: float) -> Wait | None:
        left = since + TIDY_SECONDS - self.snapshot.now
        checkpoint_state = self.checkpoint_state
        untidy = (
            self.gate == "open"
            and self.snapshot.path
            and checkpoint_state.tidied < checkpoint_state.settled
        )
        possible = not self.gone and not any(
            report.storage_error for report in self.snapshot.reports
        )
        return Wait(left) if untidy and possible and left > 0 else None

    def _interruption(self, reason: Reason) -> AttemptEnd:
        request = self.request if self.request and self.request.reason == reason else None
        restarted = request is not None and RESTART_CAUSE in request.causes
        cause = "Restarted" if restarted else _CAUSES.get(reason, "SpecChanged")
        unnamed = "a worker got SIGTERM" if reason == "preemption" else "it was asked to save"
        message = formatting.some(request.causes) if request else unnamed
        if missed := self._why_unsaved():
            message += f"; the save was missed: {missed}"
        return self._end(cause, message, request.worker if request else None)

    def _why_unsaved(self) -> str | None:
        if self.interrupted:
            return self.interrupted.error
        if self.gate != "open" or self.snapshot.path is None:
            return None
        history = self.snapshot.records.history()
        if history and history[0].step >= progress.step(self.snapshot):
            return None
        if self.forced:
            return f"it was given up by force{self._last_error()}"
        if failed := progress.failed_save(self.snapshot):
            return failed.error
        rounds = self.snapshot.records.rounds
        if rounds is None or rounds.interruption is None:
            if any(
                outcome.save.reason == "preemption" for outcome in self.checkpoint_state.outcomes
            ):
                return "a worker was lost during the handover, after the first save"
            return "the ranks did not all answer in time"
        doing = {a for report in self.snapshot.reports for a in report.activities} - {
            "save",
            "done",
        }
        if not doing:
            return f"writing step {rounds.interruption.step} took longer than the notice gave"
        activity = max(doing, key=lambda name: (name.startswith("section:"), name != "step", name))
        return f"a rank was still in {activity}, short of step {rounds.interruption.step}"

    def _last_error(self) -> str:
        failed = progress.failed_save(self.snapshot)
        return f" ({failed.error})" if failed else ""

    def _loss(self, position: int | None) -> AttemptEnd:
        if position is None:
            return self._end("WorkerLost", "a worker was out of reach")
        pod = self.snapshot.members[position]
        ended = pod.termination if pod else None
        words = ": ".join(filter(None, [ended.reason, ended.message[:200]])) if ended else ""
        how = f" ({words})" if words else ""
        return self._end(
            "WorkerLost", f"{self._place(position)} was lost without notice{how}", position
        )

    def _hang(self, hang: Hang) -> AttemptEnd:
        ranks_by_stack = defaultdict(list)
        for _, exit in sorted(self.exits, key=lambda each: each[1].rank):
            if exit.log:
                ranks_by_stack[exit.log].append(str(exit.rank))
        # The odd one out is most likely the one that hung.
        groups = sorted(ranks_by_stack.items(), key=lambda group: len(group[1]))[:4]
        log = "\n".join(
            f"rank {', '.join(ranks[:32])}:\n{stack[: 2 * MAX_LOG_LENGTH // len(groups)]}"
            for stack, ranks in groups
        )
        message = f"no rank got anywhere for {formatting.span(hang.seconds)}, in {hang.activity}"
        return self._end("Hung", message).model_copy(update={"log": log or None})

    def _failure(self, position: int, exit: Exit) -> AttemptEnd:
        # As a shell reports it, so that 137 can be declared too.
        code = exit.code if exit.code >= 0 else 128 - exit.code
        killer = "OOMKilled" if exit.out_of_memory else _signal_name(exit.code)
        if killer:
            how = "ran out of memory" if exit.out_of_memory else f"was killed by {killer}"
        elif exit.code:
            how = f"exited with code {exit.code}"
        else:
            how = "exited without a final checkpoint: end the loop with break, or job.finish()"
        message = f"rank {exit.rank} ({self._place(position)}) {how}"
        end = self._end(_cause_of_exit(self.snapshot, code), message, position)
        log = exit.log[-MAX_LOG_LENGTH:] or None
        return end.model_copy(
            update={"rank": exit.rank, "exit_code": code, "signal": killer, "log": log}
        )

    def _place(self, position: int) -> str:
        pod = self.snapshot.members[position]
        return formatting.place(self.attempt.worker_at(position), pod.node if pod else None)

    def _end(self, cause: Cause, message: str, position: int | None = None) -> AttemptEnd:
        known = position is not None and 0 <= position < len(self.snapshot.members)
        pod = self.snapshot.members[position] if position is not None and known else None
        return self._with_steps(
            AttemptEnd(
                attempt=self.attempt.number,
                cause=cause,
                message=message[:MAX_LOG_LENGTH],
                time=moment(self.snapshot.now),
                worker=self.attempt.worker_at(position) if position is not None and known else None,
                node=pod.node if pod else None,
            )
        )

    def _with_steps(self, end: AttemptEnd) -> AttemptEnd:
        step, history = progress.step(self.snapshot), self.snapshot.records.history()
        resumed = self.checkpoint_state.resume.step if self.checkpoint_state.resume else 0
        saved = history[0].step if history else resumed
        lost = 0 if end.cause == "Completed" or self.gate != "open" else max(step - saved, 0)
        seconds = progress.seconds_trained(self.snapshot, self.snapshot.job.status)
        update = {"step": step, "steps_lost": lost, "training_seconds": seconds}
        return end.model_copy(update=update)


def _innocence(exit: Exit) -> tuple[bool, bool, float]:
    """A rank that loses a peer raises or is aborted by NCCL, and may be gone before that peer."""
    return exit.code in (1, -signal.SIGABRT), exit.code >= 0 and exit.code != 1, exit.time


def _signal_name(code: int) -> str | None:
    if code >= 0:
        return None
    return signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
