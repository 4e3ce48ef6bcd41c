"""Decides how long `laststep restart` waits for a save before it treats the ranks as hung."""

from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Request

LEAST_SECONDS = 60.0


def deadline(snapshot: JobSnapshot, request: Request) -> float | None:
    """Returns when `laststep restart` stops waiting for ranks that neither train nor save.

    `request` is the restart's save request. There is no deadline, and the result is None, while all
    ranks are busy saving or a sidecar is down, because the ranks are not at fault then.
    """
    activities = {activity for report in snapshot.reports for activity in report.activities}
    if activities == {"save"} or snapshot.sidecar_outage:
        return None
    save = snapshot.records.save_metrics.last_save_seconds
    if "save" in activities and save is None:
        timeout = snapshot.grace_seconds
    else:
        # An evaluation that has taken long before is no hang.
        longest = snapshot.job.status.longest_seconds
        usual = max((longest.get(activity, 0.0) for activity in activities), default=0.0)
        timeout = LEAST_SECONDS + usual + 4 * ((snapshot.step_seconds or 0) + (save or 0))
    return _silent_since(snapshot, request) + timeout


def _silent_since(snapshot: JobSnapshot, request: Request) -> float:
    """Returns the time from which the ranks' failure to answer a save request is measured.

    That is the latest of the request itself, the last save, and the end of an outage of the store,
    the storage or a sidecar.
    """
    times, checkpoint_state = [request.since], snapshot.records.checkpoint_state
    if checkpoint_state and checkpoint_state.last:  # Even a save that failed was an answer.
        times.append(min(checkpoint_state.last.time, snapshot.now))
    for condition in map(snapshot.job.status.condition, ("StoreReachable", "Saving")):
        if condition and condition.reason in ("Unreachable", "SidecarAway"):
            times.append(snapshot.now)  # The outage has ended since the last status write.
        elif condition:
            times.append(condition.last_transition_time.timestamp())
    return max(times)
