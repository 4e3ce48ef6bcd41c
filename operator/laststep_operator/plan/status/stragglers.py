"""Names the rank that holds the rest back, from how long each rank works on a step.

Naming one takes much more than keeping it named, since every change of the status is a write.
"""

import statistics
from collections.abc import Iterator, Sequence

from laststep_common.protocol.messages import Work
from laststep_operator.api.status import Straggler, TrainingJobStatus
from laststep_operator.plan import formatting
from laststep_operator.plan.actions import Event
from laststep_operator.plan.snapshot import JobSnapshot
from laststep_store.schema.records import Attempt

NAMED_FROM = 0.10
CLEARED_BELOW = 0.05
# A smaller delay is not worth a look: as a share of the whole step, and in seconds.
LEAST_SHARE_OF_STEP = 0.05
LEAST_SECONDS = 0.005
# The percentage follows only a change of this many points, and of this share of itself.
RESTATED_FROM_POINTS, RESTATED_FROM_SHARE = 10, 0.25
_CREDIBLE_SECONDS = (1e-6, 1e6)
_MAX_PERCENT = 100_000


def find(snapshot: JobSnapshot, status: TrainingJobStatus) -> Straggler | None:
    attempt = snapshot.attempt
    if status.phase != "Running" or attempt is None or attempt.number != status.attempts:
        return None
    named = status.straggler
    ranks = list(_credible_work(snapshot, attempt))
    verdict = judge(ranks, (named.rank, named.slower_percent) if named else None)
    if verdict is None:
        return None
    rank, percent = verdict
    position = rank // attempt.ranks_per_worker
    pod = snapshot.members[position] if position < len(snapshot.members) else None
    node = pod.node if pod else None
    worker = attempt.worker_at(position)
    return Straggler(rank=rank, worker=worker, node=node, slower_percent=percent)


def judge(ranks: Sequence[Work], named: tuple[int, int] | None) -> tuple[int, int] | None:
    """The rank, and by how many percent it is slower. `named` is the last verdict."""
    incumbent = next((work for work in ranks if named and work.rank == named[0]), None)
    if len(ranks) < 2 or (named and incumbent is None):
        return named  # a sidecar that has just restarted says nothing either way
    usual = statistics.median_low(work.median_seconds for work in ranks)
    if incumbent and incumbent.median_seconds < (1 + CLEARED_BELOW) * usual:
        incumbent = None
    # Slow in three steps of four. If all ranks slow down, their medians show it before that.
    slowest = max(ranks, key=lambda work: work.lower_quartile_seconds)
    lead = slowest.lower_quartile_seconds - (incumbent.median_seconds if incumbent else usual)
    step = statistics.median_low(work.step_seconds for work in ranks)
    matters = lead >= max(NAMED_FROM * usual, LEAST_SHARE_OF_STEP * step, LEAST_SECONDS)
    # Otherwise its steps are longer too: nobody waits for it, or the others' reports are older.
    awaited = slowest.step_seconds - step < (slowest.median_seconds - usual) / 2
    if matters and awaited:
        return slowest.rank, _percent(slowest, usual)
    if not (named and incumbent):
        return None
    percent = _percent(incumbent, usual)
    moved = abs(percent - named[1]) >= max(RESTATED_FROM_POINTS, RESTATED_FROM_SHARE * named[1])
    return (incumbent.rank, percent) if moved else named


def events(attempt: Attempt, status: TrainingJobStatus) -> Iterator[Event]:
    if straggler := status.straggler:
        message = (
            f"Rank {straggler.rank} of {formatting.place(straggler.worker, straggler.node)} "
            "holds the "
            f"others back: it works {straggler.slower_percent}% longer on each step"
        )
        yield Event(f"straggler/{attempt.token}/{straggler.rank}", "Straggler", message, "Warning")


def _percent(work: Work, usual: float) -> int:
    return min(round(100 * (work.median_seconds / usual - 1)), _MAX_PERCENT)


def _credible_work(snapshot: JobSnapshot, attempt: Attempt) -> Iterator[Work]:
    """A tenant can write anything into the store."""
    least, most = _CREDIBLE_SECONDS
    for position, report in enumerate(snapshot.reports):
        for work in report.measures.work[: attempt.ranks_per_worker]:
            is_its_own = work.rank // attempt.ranks_per_worker == position
            quartile, median = work.lower_quartile_seconds, work.median_seconds
            if is_its_own and least <= quartile <= median <= work.step_seconds <= most:
                yield work
