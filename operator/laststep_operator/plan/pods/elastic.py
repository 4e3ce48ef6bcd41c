"""How many workers an attempt has: when a job starts smaller, and when it grows again."""

import math
from datetime import datetime

from laststep_operator.api import values
from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.pods.pod_set import Roster
from laststep_operator.plan.snapshot import Scene, moment
from laststep_store.schema.records import Attempt

# For a surviving pod to end its old ranks, however short `resizeDelay` is.
SURVIVOR_SECONDS = 15.0


def largest(spec: TrainingJobSpec, available: int) -> int | None:
    """The largest size that the job may have with that many pods."""
    least, most = spec.min_workers or spec.workers, min(available, spec.workers)
    sizes = spec.allowed_workers or [most]
    return max((size for size in sizes if least <= size <= most), default=None)


def within_reach(scene: Scene, spares: Roster) -> int:
    """The size that the next attempt could have at once, or 0."""
    staying = sum(not (pod and scene.is_leaving(pod)) for pod in scene.members)
    return largest(scene.job.spec, staying + len(spares.warm)) or 0


def has_enough_pods(scene: Scene) -> bool:
    """An elastic job can go on with the pods that are up, whatever becomes of the rest."""
    reports, alive = scene.records.reports, scene.records.alive
    attached = (p for uid, p in scene.pods.items() if uid in reports and reports[uid].attached)
    up = {
        p.worker for p in attached if p.uid in alive and not (p.termination or scene.is_leaving(p))
    }
    return scene.job.spec.min_workers is not None and largest(scene.job.spec, len(up)) is not None


def start(scene: Scene, status: TrainingJobStatus, workers: Roster) -> tuple[list[int], float]:
    """The workers that an attempt could start with now, and how much longer to wait for more."""
    absent = set(workers.absent)
    ready = [worker for worker in sorted(workers.chosen) if worker not in absent]
    size = largest(scene.job.spec, len(ready))
    if size is None or not absent:
        return ready[: size or 0], 0.0
    # Survivors first: they are warm, and hold the checkpoint in memory.
    former = set(scene.attempt.members if scene.attempt else ())
    ready.sort(key=lambda worker: workers.chosen[worker].uid not in former)
    survivors = {worker for worker, pod in workers.chosen.items() if pod.uid in former}
    if survivors <= set(ready) and _may_go_on(scene, status, size, bool(survivors)):
        return sorted(ready[:size]), 0.0
    since = _waiting_since(scene, status, workers, survivors)
    delay = max(_delay(scene), SURVIVOR_SECONDS if survivors & absent else 0.0)
    return sorted(ready[:size]), max(since + delay - scene.now, 0.0)


def _may_go_on(scene: Scene, status: TrainingJobStatus, size: int, has_survivors: bool) -> bool:
    """It is no smaller than it was, so whatever is missing has been waited for already."""
    in_place = has_survivors or (bool(status.history) and status.history[-1].cause == "Preempted")
    return in_place and scene.attempt is not None and size >= len(scene.attempt.members) > 0


def _waiting_since(
    scene: Scene, status: TrainingJobStatus, workers: Roster, survivors: set[int]
) -> float:
    waiting = (c for c in status.conditions if (c.type, c.status) == ("WorkersReady", "False"))
    since = next((c.last_transition_time.timestamp() for c in waiting), scene.now)
    if status.start_time:  # It may have been suspended since.
        since = max(since, status.start_time.timestamp())
    pods = [workers.chosen.get(worker) for worker in set(workers.absent) - survivors]
    if len(pods) < len(workers.absent):
        return since
    # A replacement has been waited for since the handover began.
    return min(since, max(pod.created if pod else scene.now for pod in pods))


def must_shrink(scene: Scene, attempt: Attempt) -> bool:
    """The spec no longer allows these members."""
    spec, size = scene.job.spec, len(attempt.members)
    if size > spec.workers:
        return True
    return size not in (spec.allowed_workers or [size]) and largest(spec, size) is not None


def growth_time(
    scene: Scene, status: TrainingJobStatus, attempt: Attempt, spares: Roster
) -> datetime | None:
    """Pods that have come back must stay for a while first, so that the size does not flap."""
    spec, size = scene.job.spec, len(attempt.members)
    if within_reach(scene, spares) <= size:
        return None
    if largest(spec, size) is None:  # it was scaled up, and is below its least size
        return moment(scene.now)
    if not status.next_resize_time:
        return moment(math.ceil(scene.now + _delay(scene)))
    # The pods that it began to wait with may have made way for others.
    oldest = min((spares.chosen[worker].started or 0 for worker in spares.warm), default=0)
    return max(status.next_resize_time, moment(min(oldest, scene.now) + _delay(scene)))


def _delay(scene: Scene) -> float:
    return values.seconds(scene.job.spec.resize_delay)
