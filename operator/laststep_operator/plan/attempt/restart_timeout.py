"""Decides how long `laststep restart` waits for a save before it treats the ranks as hung."""

from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Request

LEAST_SECONDS = 60.0


def deadline(snapshot: JobSnapshot, request: Request) -> float | None:
    """Returns when stalled ranks are stopped without the save that a restart has requested.

    Returns None while the ranks wait for something else: for the storage, when all of them are
    saving, or for a sidecar that is down.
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
    """Returns since when the ranks could have saved for the request, and have not."""
    times, checkpoint_state = [request.since], snapshot.records.checkpoint_state
    if checkpoint_state and checkpoint_state.last:  # Even a save that failed was an answer.
        times.append(min(checkpoint_state.last.time, snapshot.now))
    for condition in map(snapshot.job.status.condition, ("StoreReachable", "Saving")):
        if condition and condition.reason in ("Unreachable", "SidecarAway"):
            times.append(snapshot.now)  # The outage has ended since the last status write.
        elif condition:
            times.append(condition.last_transition_time.timestamp())
    return max(times)
