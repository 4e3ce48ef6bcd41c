"""Keeps a timeline of the job's whole life in `status.chronicle`, which outlasts Events and pods.

It is brought up to date only when the status changes anyway, so it causes no write. Each list has
a fixed length. A full one is thinned where it is densest, and so always spans the whole life.
"""

import math
from collections.abc import Callable, Iterable, Mapping

from laststep_operator.api.status import JobTimeline, TrainingJobStatus
from laststep_operator.api.status.timeline import (
    Entry,
    NoticeEntry,
    Point,
    Saved,
    Span,
    read,
    write,
)
from laststep_operator.plan.preemption import save_requests
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Request

MAX_SPANS = 20
MAX_SAVES = 32
MAX_NOTICES = 16
MAX_POINTS = 64
_MAX_SOURCE_LENGTH = 64
_MAX_SECONDS = 10**7


def updated(
    snapshot: JobSnapshot, status: TrainingJobStatus, requests: Mapping[str, Request | None]
) -> TrainingJobStatus:
    """Returns the status with new attempts, saves, notices and loss values in its timeline."""
    if not status.attempts or status == snapshot.job.status:
        return status
    old = status.chronicle or JobTimeline()
    metric = _metric(old.metric, status.metrics)
    new = JobTimeline(
        attempts=_attempts(snapshot, status, old.attempts),
        saves=_saves(snapshot, old.saves),
        notices=_notices(snapshot, requests, old.notices),
        metric=metric,
        curve=_curve(snapshot, status, metric, old.curve if metric == old.metric else []),
    )
    return status if new == old else status.model_copy(update={"chronicle": new})


def _attempts(snapshot: JobSnapshot, status: TrainingJobStatus, lines: list[str]) -> list[str]:
    """Returns `status.chronicle.attempts` with the latest attempt added or brought up to date.

    `lines` is the field's old value, with one line of text for each attempt or merged group.
    """
    now, number = round(snapshot.now, 2), status.attempts
    span = next(iter(read(Span, lines[-1:])), None)
    if span and span.last == number:
        if span.end:
            return lines
        lines = lines[:-1]
    else:
        span = Span(number, number, now, 0.0, 0.0, 0, "Running")
    if not span.training and any(report.step is not None for report in snapshot.reports):
        span = span._replace(training=now)
    if status.phase != "Running":
        # The latest entry counts, since containers that crashed before the attempt began are
        # recorded under its number too.
        end = next((each for each in reversed(status.history) if each.attempt == number), None)
        cause, lost = (end.cause, end.steps_lost) if end else (status.phase, 0)
        span = span._replace(end=now, steps_lost=lost, cause=cause)
    if len(lines) >= MAX_SPANS:
        lines = write(_merge_shortest(read(Span, lines)))
    return lines + write([span])


def _merge_shortest(spans: list[Span]) -> list[Span]:
    """Merges the two neighbouring attempt entries of a timeline that cover the least time."""
    if len(spans) < 2:
        return spans
    at = min(range(len(spans) - 1), key=lambda i: spans[i + 1].end - spans[i].start)
    one, other = spans[at : at + 2]
    merged = other._replace(
        first=one.first,
        start=one.start,
        training=one.training or other.training,
        steps_lost=one.steps_lost + other.steps_lost,
    )
    return [*spans[:at], merged, *spans[at + 2 :]]


def _saves(snapshot: JobSnapshot, lines: list[str]) -> list[str]:
    """Returns `status.chronicle.saves` with the newly committed, handed over or failed saves.

    `lines` is the field's old value, with one line of text for each save.
    """
    attempt, checkpoint_state = snapshot.attempt, snapshot.records.checkpoint_state
    if not (attempt and checkpoint_state):
        return lines
    known = max(((each.attempt, each.ordinal) for each in read(Saved, lines[-1:])), default=(0, 0))
    fresh = [
        Saved(
            _within(outcome.time, snapshot.now),
            attempt.number,
            outcome.save.ordinal,
            outcome.save.step,
            _within(outcome.seconds, _MAX_SECONDS),
            "failed" if outcome.error else "committed",
            outcome.save.reason,
        )
        for outcome in checkpoint_state.outcomes[-MAX_SAVES:]
        if (attempt.number, outcome.save.ordinal) > known and (outcome.kept or outcome.error)
    ]
    if protected := checkpoint_state.handed_over:
        save, seconds = protected.save, _within(protected.seconds, _MAX_SECONDS)
        place = attempt.number, save.ordinal
        if place > max([known, *((each.attempt, each.ordinal) for each in fresh)]):
            time = _within(protected.time, snapshot.now)
            fresh.append(Saved(time, *place, save.step, seconds, "protected", save.reason))
    if not fresh:
        return lines

    def worth(before: Saved, save: Saved, after: Saved) -> float:
        routine = save.reason == "periodic" and save.outcome == "committed"
        return (after.time - before.time) * (1 if routine else 8)

    return write(_thinned(read(Saved, lines) + fresh, MAX_SAVES, worth))


def _notices(
    snapshot: JobSnapshot, requests: Mapping[str, Request | None], lines: list[str]
) -> list[str]:
    """Returns `status.chronicle.notices` with any new preemption notice or hint added.

    `lines` is the field's old value, with one line of text for each. New ones are found in
    `requests`, the save requests by kind.
    """
    known = max((each.time for each in read(NoticeEntry, lines[-1:])), default=0.0)
    fresh = sorted(
        NoticeEntry(
            round(request.since, 2),
            round(_within((request.deadline or 0) - request.since, _MAX_SECONDS)),
            slot,
            "; ".join(request.causes)[:_MAX_SOURCE_LENGTH],
        )
        for slot in (save_requests.HINT, save_requests.NOTICE)
        if (request := requests.get(slot))
        and request.since <= snapshot.now
        and round(request.since, 2) > known
    )
    if not fresh:
        return lines
    notices = read(NoticeEntry, lines) + fresh
    return write(_thinned(notices, MAX_NOTICES, lambda before, _, after: after.time - before.time))


def _metric(current: str, reported: Iterable[str]) -> str:
    """Returns the name of the metric to plot, which is the one most like a training loss.

    `reported` has the names of the script's metrics. `current` is the metric that has been plotted
    so far, and is kept unless another name fits better.
    """

    def fitness(name: str) -> tuple[bool, bool, bool]:
        loss = "loss" in name.lower()
        return name == "loss", loss, loss and "val" not in name.lower()

    return max(filter(None, [current, *reported]), key=fitness, default="")


def _curve(
    snapshot: JobSnapshot, status: TrainingJobStatus, metric: str, lines: list[str]
) -> list[str]:
    """Returns the points of the timeline's loss curve, with the latest reported value added."""
    # Until a new attempt reports, the status holds the last one's value, of another step.
    report = next((each for each in snapshot.reports if metric in each.metrics), None)
    if metric not in status.metrics or not (report and report.step and report.step < 2**53):
        return lines
    point = Point(round(snapshot.now, 2), report.step, float(f"{status.metrics[metric]:.5g}"))
    match read(Point, lines[:1] + lines[-2:]):
        case [*_, last] if last.step == point.step:
            return lines
        # The last point moves along until it is far enough from the one before to stay.
        case [first, before, last] if last.step < point.step and (
            0 < last.step - before.step < (last.step - first.step) / MAX_POINTS
        ):
            return lines[:-1] + write([point])

    def worth(before: Point, point: Point, after: Point) -> float:
        return abs(point.step - before.step) + abs(after.step - point.step)

    return write(_thinned([*read(Point, lines), point], MAX_POINTS, worth))


def _thinned(
    entries: list[Entry], most: int, worth: Callable[[Entry, Entry, Entry], float]
) -> list[Entry]:
    """Shortens a timeline's list to `most` entries, by removing those that matter least.

    `worth(previous, entry, next)` says how much an entry matters. The first and the last are kept.
    """
    while len(entries) > most:
        rated = [worth(*three) for three in zip(entries, entries[1:], entries[2:], strict=False)]
        del entries[1 + rated.index(min(rated))]
    return entries


def _within(seconds: float, most: float) -> float:
    """Returns `seconds` clamped between 0 and `most`, since a job's pods can report any number."""
    return round(min(max(seconds, 0.0), most), 2) if math.isfinite(seconds) else 0.0
