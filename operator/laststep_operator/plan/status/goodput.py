"""Books every second of a job's life to one part.

The books are in the status, and `until` moves on by exactly what is booked, so the parts add up
whatever restarts. Time alone changes nothing: a job that waits costs no write. Between attempts a
stretch is booked when the next begins. Within one, the ranks' own timesheets are booked, which are
running totals and so also cover the time in which no operator looked.
"""

from datetime import UTC, datetime

from laststep._telemetry.timing import merge
from laststep_operator.api.status import AttemptEnd, TrainingJobStatus
from laststep_operator.api.status_totals import Booked, Goodput, Part
from laststep_operator.plan.snapshot import Scene, moment
from laststep_operator.plan.status import progress

# Ranks that take longer to join, in a job that has never counted a step, are taken never to.
LONGEST_START_SECONDS = 600.0
# A tenant can write anything into the store.
_MOST = 1e15


def observe(scene: Scene, status: TrainingJobStatus) -> TrainingJobStatus:
    """`status` is the plan's, and is compared with the job's own to see what has just happened."""
    before = scene.job.status
    if before.completion_time and status.completion_time:
        return status
    books = _Books(scene, status)
    if before.phase == "Running" or status.attempts > before.attempts:
        books.follow_attempt()
    if status.phase != "Running":
        books.turn_to(_between_attempts(scene, status))
    if books.goodput == status.goodput:
        return status
    return status.model_copy(update={"goodput": books.goodput})


def new_end(scene: Scene, status: TrainingJobStatus) -> AttemptEnd | None:
    """The end that this very plan has found."""
    # An earlier end may have had its lost steps corrected, which does not make it a new one.
    last = status.history[-1] if status.history else None
    is_new = last is not None and not last.steps_recovered
    return last if is_new and [last] != scene.job.status.history[-1:] else None


def measured(scene: Scene, status: TrainingJobStatus) -> Booked | None:
    """The running attempt's totals, once it is past the gate. None of them ever falls."""
    booked, rounds = status.goodput.booked if status.goodput else None, scene.records.rounds
    known = scene.records.connected and scene.attempt and scene.attempt.number == status.attempts
    if not (known and rounds and rounds.gate == "open"):
        return booked
    booked = booked or _nothing_booked(scene)
    measures = merge([report.measures for report in scene.reports])
    step = progress.reported_step(scene) or 0
    totals = {
        "step": step,
        "restore_seconds": measures.restore_seconds,
        "stall_seconds": measures.stall_seconds,
        "training_seconds": measures.training_seconds,
        "joules": sum(measures.joules.values()),
    }
    risen = {k: round(v, 6) for k, v in totals.items() if getattr(booked, k) < v < _MOST}
    return booked.model_copy(update=risen)


def seconds_trained(scene: Scene, status: TrainingJobStatus) -> float:
    """Return for how long the running attempt has trained, its saves included."""
    if (totals := measured(scene, status)) is None:
        return 0.0
    # Ranks that have yet to report a measure are timed from the gate.
    seconds = totals.training_seconds + totals.stall_seconds
    return round(seconds or max(scene.now - totals.since.timestamp(), 0.0), 3)


def _nothing_booked(scene: Scene) -> Booked:
    ledger = scene.records.ledger
    return Booked(
        since=moment(scene.now), step=ledger.resume.step if ledger and ledger.resume else 0
    )


def _between_attempts(scene: Scene, status: TrainingJobStatus) -> Part | None:
    if status.completion_time:
        return None
    if status.phase == "Suspended":
        return "suspended"
    placed = {
        pod.worker
        for pod in scene.pods.values()
        if pod.node and not (pod.deleting or pod.termination or scene.is_leaving(pod))
    }
    resting = status.next_attempt_time and status.next_attempt_time.timestamp() > scene.now
    ready = len(placed) >= scene.job.spec.workers and scene.records.connected and not resting
    return "starting" if ready else "waiting"


class _Books:
    def __init__(self, scene: Scene, status: TrainingJobStatus) -> None:
        self._scene, self._status = scene, status
        self._end = new_end(scene, status)
        ledger = scene.records.ledger
        self._resumes = bool(ledger and ledger.resume)
        # A job that ran under a release without these books begins them now.
        created = scene.job.created if scene.job.status.attempts == 0 else None
        self.goodput = status.goodput or Goodput(
            until=_instant(min(created or scene.now, scene.now)),
            current="suspended" if scene.job.spec.suspend else "waiting",
        )

    def turn_to(self, part: Part | None) -> None:
        if part != self.goodput.current:
            self._book_until(self.goodput.current or "suspended", self._scene.now)
            self._set(current=part)

    def follow_attempt(self) -> None:
        over = self._status.phase != "Running"
        horizon = self._last_exit() if over else self._scene.now
        if totals := measured(self._scene, self._status):
            self._book_timesheets(totals, horizon)
        elif self._scene.records.connected:
            self._await_gate(horizon)
        if over:
            self._book_until(self._last_stretch(), horizon)
            furthest = max(self.goodput.furthest_step, self._end.step if self._end else 0)
            # Whatever is left, the job has waited for the operator.
            self._set(current="waiting", booked=None, furthest_step=furthest)

    def _await_gate(self, horizon: float) -> None:
        scene, goodput = self._scene, self.goodput
        if scene.job.status.phase != "Running" and goodput.current != "starting":
            self.turn_to("starting")
        elif scene.job.status.phase != "Running":
            self._book_until("starting", horizon)
        if not any(report.joined for report in scene.reports):
            if goodput.current != "restoring" and self._never_joins(horizon):
                self._set(current="training")
            return
        if self.goodput.current == "training":
            self._set(current="starting")
        ranks = sum(report.joined for report in scene.reports)
        if scene.attempt and ranks == scene.attempt.world_size and self._resumes:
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
        booked = goodput.booked or _nothing_booked(self._scene)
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
        current, ledger = self.goodput.current or "waiting", self._scene.records.ledger
        if self.goodput.booked is None or self._end is None or self._end.cause == "StoreReset":
            return current
        if self._end.cause == "Completed":
            return "training"
        if ledger and ledger.last and ledger.last.save.interrupts and not ledger.last.error:
            return "save_stall"
        return current if current == "restoring" else "repeated_work"

    def _last_exit(self) -> float:
        scene = self._scene
        token = scene.attempt.token if scene.attempt else None
        launchers = (r.launcher for r in scene.reports if r.launcher and r.launcher.token == token)
        times = [exit.time for launcher in launchers for exit in launcher.exits]
        return max((time for time in times if 0 < time < scene.now), default=scene.now)

    def _book_until(self, part: Part, time: float) -> None:
        self._book(part, _MOST, time)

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
