"""How long a job trains on after a notice, while the replacements start.

The job saves at once, so nothing that was done before the notice depends on what is decided here.
"""

import math
from dataclasses import replace

from laststep_operator.api import values
from laststep_operator.api.spec import TrainingJobSpec
from laststep_operator.plan.pods import elastic
from laststep_operator.plan.pods.pod_set import PodSet
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Request

# Steps and saves vary, clocks differ, and a notice reaches us a little late.
SAFETY_FACTOR = 1.5
SAFETY_SECONDS = 3.0
# The scheduler's word for a volume that only the leaving pod's end can free.
_VOLUME_IN_USE = "ReadWriteOncePod"


def is_enabled(spec: TrainingJobSpec) -> bool:
    """Without checkpoints, what it trained meanwhile would be thrown away.

    Kueue admits a replacement only after the pod that it replaces has ended.
    """
    wanted = values.seconds(spec.handover_timeout) > 0
    return wanted and spec.checkpoint is not None and not spec.in_kueue


def is_possible(snapshot: JobSnapshot) -> bool:
    """Whether the running attempt can go on in spite of its notices."""
    rounds = snapshot.records.rounds
    training = rounds is not None and rounds.gate == "open"
    return (
        is_enabled(snapshot.job.spec)
        and training
        and all(pod and not pod.termination for pod in snapshot.members)
        and not any(n.urgent for pod in snapshot.members if pod for n in snapshot.notices(pod))
    )


def timed(snapshot: JobSnapshot, notice: Request, spares: PodSet) -> Request:
    """The notice's request, which interrupts once it is time to switch."""
    switch_at = _latest_switch(snapshot, notice)
    if (
        snapshot.now >= switch_at
        or _is_covered(snapshot, spares)
        or _is_in_the_way(snapshot, spares)
    ):
        return replace(notice, interrupts=True, switch_at=None, terminating=())
    terminating = [
        p.uid for p in snapshot.members if p and (p.notices or snapshot.got_sigterm(p.uid))
    ]
    return replace(notice, interrupts=False, switch_at=switch_at, terminating=tuple(terminating))


def seconds_to_save(snapshot: JobSnapshot) -> float:
    # The handover's first save may still be under way, and does not give way to the second.
    needed = 2 * (snapshot.step_seconds or 0.0) + 2 * (
        snapshot.records.save_metrics.last_save_seconds or 0.0
    )
    return SAFETY_FACTOR * needed + SAFETY_SECONDS


def _latest_switch(snapshot: JobSnapshot, notice: Request) -> float:
    assert notice.deadline is not None
    margin = seconds_to_save(snapshot)
    if snapshot.records.save_metrics.last_save_seconds is None:
        # The first save will tell. Until it has, keep half of the notice for the second.
        margin = max(margin, (notice.deadline - notice.since) / 2)
    timeout = values.seconds(snapshot.job.spec.handover_timeout)
    # In whole seconds, lest every new measurement be a write.
    return min(notice.since + timeout, notice.deadline - math.ceil(margin))


def _is_covered(snapshot: JobSnapshot, spares: PodSet) -> bool:
    return elastic.within_reach(snapshot, spares) >= len(snapshot.members)


def _is_in_the_way(snapshot: JobSnapshot, spares: PodSet) -> bool:
    """A quota, or a volume for one pod, admits the replacement only after the old pod has gone."""
    refused = "quota" in (snapshot.job.refusal or "").lower() and bool(spares.create)
    return refused or any(_VOLUME_IN_USE in (pod.blocker or "") for pod in spares.chosen.values())
