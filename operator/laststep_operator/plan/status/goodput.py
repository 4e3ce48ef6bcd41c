"""Books every second of a job's life to one part.

The books are in the status, and `until` moves on by exactly what is booked, so the parts add up
whatever restarts. Time alone changes nothing: a job that waits costs no write. Between attempts a
stretch is booked when the next begins. Within one, the ranks' own timesheets are booked, which are
running totals and so also cover the time in which no operator looked.
"""

from datetime import UTC, datetime

from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.api.status_totals import Booked, Goodput, Part
from laststep_operator.plan import progress
from laststep_operator.plan.snapshot import JobSnapshot

# Ranks that take longer to join, in a job that has never counted a step, are taken never to.
LONGEST_START_SECONDS = 600.0


def observe(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """`status` is the plan's, and is compared with the job's own to see what has just happened."""
    before = snapshot.job.status
    if before.completion_time and status.completion_time:
        return status
    books = _Books(snapshot, status)
    if before.phase == "Running" or status.attempts > before.attempts:
        books.follow_attempt()
    if status.phase != "Running":
        books.turn_to(_between_attempts(snapshot, status))
    if books.goodput == status.goodput:
        return status
    return status.model_copy(update={"goodput": books.goodput})


def new_end(snapshot: JobSnapshot, status: TrainingJobStatus) -> AttemptEnd | None:
    """The end that this very plan has found."""
    # An earlier end may have had its lost steps corrected, which does not make it a new one.
    last = status.history[-1] if status.history else None
    is_new = last is not None and not last.steps_recovered
    return last if is_new and [last] != snapshot.job.status.history[-1:] else None


def _between_attempts(snapshot: JobSnapshot, status: TrainingJobStatus) -> Part | None:
    if status.completion_time:
        return None
    if status.phase == "Suspended":
        return "suspended"
    placed = {
        pod.worker
        for pod in snapshot.pods.values()
        if pod.node and not (pod.deleting or pod.termination or snapshot.is_leaving(pod))
    }
    resting = status.next_attempt_time and status.next_attempt_time.timestamp() > snapshot.now
    ready = len(placed) >= snapshot.job.spec.workers and snapshot.records.connected and not resting
    return "starting" if ready else "waiting"


class _Books:
    def __init__(self, snapshot: JobSnapshot, status: TrainingJobStatus) -> None:
        self._snapshot, self._status = snapshot, status
        self._end = new_end(snapshot, status)
        checkpoint_state = snapshot.records.checkpoint_state
        self._resumes = bool(checkpoint_state and checkpoint_state.resume)
        self.goodput = status.goodput or Goodput(
            until=_instant(min(snapshot.job.created or snapshot.now, snapshot.now)),
            current="suspended" if snapshot.job.spec.suspend else "waiting",
        )

    def turn_to(self, part: Part | None) -> None:
        if part != self.goodput.current:
            self._book_until(self.goodput.current or "suspended", self._snapshot.now)
            self._set(current=part)

    def follow_attempt(self) -> None:
        over = self._status.phase != "Running"
        horizon = self._last_exit() if over else self._snapshot.now
        if totals := progress.measured(self._snapshot, self._status):
            self._book_timesheets(totals, horizon)
        elif self._snapshot.records.connected:
            self._await_gate(horizon)
        if over:
            self._book_until(self._last_stretch(), horizon)
            furthest = max(self.goodput.furthest_step, self._end.step if self._end else 0)
            # Whatever is left, the job has waited for the operator.
            self._set(current="waiting", booked=None, furthest_step=furthest)

    def _await_gate(self, horizon: float) -> None:
        snapshot, goodput = self._snapshot, self.goodput
        if snapshot.job.status.phase != "Running" and goodput.current != "starting":
            self.turn_to("starting")
        elif snapshot.job.status.phase != "Running":
            self._book_until("starting", horizon)
        if not any(report.joined for report in snapshot.reports):
            if goodput.current != "restoring" and self._never_joins(horizon):
                self._set(current="training")
            return
        if self.goodput.current == "training":
            self._set(current="starting")
        ranks = sum(report.joined for report in snapshot.reports)
        if snapshot.attempt and ranks == snapshot.attempt.world_size and self._resumes:
            self.turn_to("restoring")

    def _never_joins(self, horizon: float) -> bool:
        """Such a script gives no sign of what it does, so all of its run counts as training."""
        goodput = self.goodput
        if goodput.furthest_step or self._resumes:
            return False
        completed = self._end is not None and self._end.cause == "Completed"
        long = horizon - goodput.until.timestamp() > LONGEST_START_SECONDS
        return completed or long or goodput.training_seconds > 0

    def _book_timesheets(self, totals: Booked, horizon: float) -> None:
        goodput = self.goodput
        booked = goodput.booked or progress.nothing_booked(self._snapshot)
        restore = totals.restore_seconds - booked.restore_seconds
        stall = totals.stall_seconds - booked.stall_seconds
        stepping = totals.training_seconds - booked.training_seconds
        if goodput.booked is None:
            lead_up: Part = "restoring" if goodput.current == "restoring" else "starting"
            self._book_until(lead_up, horizon - restore - stall - stepping)
        repeated = stepping * _share_repeated(booked.step, totals.step, goodput.furthest_step)
        # The ranks' clocks may run ahead of ours, and it is training that gives way.
        self._book("restoring" if self._resumes else "starting", restore, horizon)
        self._book("save_stall", stall, horizon)
        self._book("repeated_work", repeated, horizon)
        self._book("training", stepping - repeated, horizon)
        current: Part = "repeated_work" if totals.step < goodput.furthest_step else "training"
        loading = self._resumes and not (totals.restore_seconds or totals.training_seconds)
        self._set(booked=totals, current="restoring" if loading else current)

    def _last_stretch(self) -> Part:
        """What the time after the last thing that the ranks finished has turned out to be."""
        current, checkpoint_state = (
            self.goodput.current or "waiting",
            self._snapshot.records.checkpoint_state,
        )
        if self.goodput.booked is None or self._end is None or self._end.cause == "StoreReset":
            return current
        if self._end.cause == "Completed":
            return "training"
        if (
            checkpoint_state
            and checkpoint_state.last
            and checkpoint_state.last.save.interrupts
            and not checkpoint_state.last.error
        ):
            return "save_stall"
        return current if current == "restoring" else "repeated_work"

    def _last_exit(self) -> float:
        snapshot = self._snapshot
        token = snapshot.attempt.token if snapshot.attempt else None
        launchers = (
            r.launcher for r in snapshot.reports if r.launcher and r.launcher.token == token
        )
        times = [exit.time for launcher in launchers for exit in launcher.exits]
        return max((time for time in times if 0 < time < snapshot.now), default=snapshot.now)

    def _book_until(self, part: Part, time: float) -> None:
        self._book(part, progress.MAX_TOTAL, time)

    def _book(self, part: Part, seconds: float, horizon: float) -> None:
        until, field = self.goodput.until.timestamp(), f"{part}_seconds"
        if (seconds := round(min(seconds, horizon - until), 3)) > 0:
            total = round(getattr(self.goodput, field) + seconds, 3)
            self._set(**{field: total}, until=_instant(until + seconds))

    def _set(self, **fields: object) -> None:
        self.goodput = self.goodput.model_copy(update=fields)


def _share_repeated(first: int, last: int, furthest: int) -> float:
    if last <= first:
        return float(last < furthest)
    return max(min(last, furthest) - first, 0) / (last - first)


def _instant(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
