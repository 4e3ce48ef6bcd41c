"""When `laststep restart` takes ranks that do not save for hung, and ends them."""

from laststep_operator.plan.snapshot import Scene
from laststep_store.schema.records import Request

LEAST_SECONDS = 60.0


def deadline(scene: Scene, request: Request) -> float | None:
    """Return when ranks that stand still are ended, or None if they wait for something else.

    That is the storage when all of them are saving, or a sidecar that is away.
    """
    activities = {activity for report in scene.reports for activity in report.activities}
    if activities == {"save"} or scene.sidecar_outage:
        return None
    save = scene.records.tally.last_save_seconds
    if "save" in activities and save is None:
        patience = scene.grace_seconds
    else:
        # An evaluation that has taken long before is no hang.
        longest = scene.job.status.longest_seconds
        usual = max((longest.get(activity, 0.0) for activity in activities), default=0.0)
        patience = LEAST_SECONDS + usual + 4 * ((scene.step_seconds or 0) + (save or 0))
    return _silent_since(scene, request) + patience


def _silent_since(scene: Scene, request: Request) -> float:
    """Return since when the ranks have been able to answer, and have not."""
    times, ledger = [request.since], scene.records.ledger
    if ledger and ledger.last:  # Even a save that failed was an answer.
        times.append(min(ledger.last.time, scene.now))
    for condition in map(scene.job.status.condition, ("StoreReachable", "Saving")):
        if condition and condition.reason in ("Unreachable", "SidecarAway"):
            times.append(scene.now)  # The outage has ended in this very pass.
        elif condition:
            times.append(condition.last_transition_time.timestamp())
    return max(times)
