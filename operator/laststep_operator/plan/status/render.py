"""Runs the other modules of this package in their order, to complete a job's status and Events.

The planner calls `observe` before it decides anything, and `describe` and `collect_events` after.
A new condition or status field gets a line in `observe` or in `describe`.
"""

from collections.abc import Mapping

from laststep_operator.api.names import JOB_LABEL
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import Event
from laststep_operator.plan.attempt import save_policy
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_operator.plan.status import (
    conditions,
    cost,
    divergence,
    events,
    findings,
    goodput,
    loss_protection,
    lost_steps,
    message,
    protection,
    spares,
    stalls,
    stragglers,
    timeline,
    totals,
    training,
)
from laststep_store.schema.records import Request


def with_fields(status: TrainingJobStatus, **fields: object) -> TrainingJobStatus:
    """Returns the status with the given fields set. It is copied only if one of them changes."""
    if all(getattr(status, name) == value for name, value in fields.items()):
        return status
    return status.model_copy(update=fields)


def observe(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with what the store's records say of the attempt and its saves."""
    status = training.observe(snapshot, status)
    # An earlier attempt's lost steps are corrected before this attempt's end can add its own.
    status = lost_steps.confirm(snapshot, status)
    status = protection.observe(snapshot, status)
    status = conditions.with_save_conditions(snapshot, status)
    # This compares the metrics that `training.observe` has just copied with the earlier ones.
    status = divergence.observe(snapshot, status)
    return with_fields(status, save_interval=save_policy.interval(snapshot, status)[1])


def describe(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    requests: Mapping[str, Request | None],
    was_finished: bool,
) -> TrainingJobStatus:
    """Fills in the status fields that only report on a job, after the planner has made decisions.

    These include the goodput, the totals, the timeline and several conditions. `requests` has the
    save requests by kind, and `was_finished` says whether the job had succeeded or failed before
    this reconcile.
    """
    status = conditions.with_pause_over(snapshot, _with_size(snapshot, status))
    # The totals count from `goodput.booked`, which `goodput.observe` then moves on.
    status = goodput.observe(snapshot, totals.observe(snapshot, status, requests))
    if status.completion_time:  # No later attempt will recover the steps that were just counted.
        status = lost_steps.confirm(snapshot, status)
    if not was_finished:
        status = protection.with_checkpoint(snapshot, status)
    status = with_fields(status, straggler=stragglers.find(snapshot, status))
    status = spares.observe(snapshot, status)
    status = findings.observe(snapshot, status)
    status = with_fields(status, observed_generation=snapshot.job.generation)
    status = conditions.with_condition(status, snapshot.now, "Valid", True, "Valid")
    status = conditions.with_phase_conditions(status, snapshot.now)
    # These come last, because they change only if something else in the status has.
    status = loss_protection.updated(snapshot, status)
    if not was_finished:
        status = timeline.updated(snapshot, status, requests)
    return cost.updated(snapshot, status)


def collect_events(
    snapshot: JobSnapshot,
    status: TrainingJobStatus,
    requests: Mapping[str, Request | None],
    was_finished: bool,
) -> list[Event]:
    """Returns all Kubernetes Events that the job's new status and its records give rise to.

    `requests` has the save requests by kind, and `was_finished` says whether the job had succeeded
    or failed before this reconcile.
    """
    if was_finished:
        # A script edit or a resume difference can be reported after the job's end, and is then
        # still worth its Event.
        return list(findings.events(status)) if status != snapshot.job.status else []
    return [
        *events.events(snapshot, status, requests),
        *message.events(snapshot, status, requests),
        *stalls.events(snapshot, status),
        *divergence.events(status),
        *protection.events(snapshot, status),
        *spares.events(snapshot, status),
        *lost_steps.events(snapshot, status),
        *events.placement_events(snapshot, status),
        *findings.events(status),
    ]


def _with_size(snapshot: JobSnapshot, status: TrainingJobStatus) -> TrainingJobStatus:
    """Returns the status with `selector` and `workers` set, which `kubectl scale` reads."""
    status = with_fields(status, selector=f"{JOB_LABEL}={snapshot.job.key.name}")
    if status.phase != "Running":
        return with_fields(status, workers=0, next_resize_time=None)
    if snapshot.attempt and snapshot.attempt.members:
        return with_fields(status, workers=len(snapshot.attempt.members))
    return status
