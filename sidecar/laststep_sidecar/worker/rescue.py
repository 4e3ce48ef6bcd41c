"""Passes a rescue between the attempt's record and a worker's ranks. It does no I/O.

The files that the ranks write in a rescue become shards when the attempt has ended.
"""

from collections.abc import Sequence

from laststep_common.protocol.messages import RankStatus
from laststep_common.protocol.rescue import Offer, RescueOrders, RescueStage, RescueStatus
from laststep_store.schema.records import Attempt, Peer


def orders(attempt: Attempt, node_rank: int, pod: Peer | None) -> RescueOrders:
    """Returns the orders for the ranks of the member with this node rank, whose pod is `pod`."""
    rescue, policy = attempt.rescue, attempt.policy
    stage: RescueStage = rescue.stage if rescue else "idle"
    return RescueOrders(
        mode=policy.rescue,
        budget=policy.frequent_budget,
        host=pod.host if pod else "",
        node=pod.node if pod else "",
        stage=stage if attempt.stage == "running" else "over",
        step=(rescue and rescue.step) or 0,
        workers=rescue.shares_of(node_rank) if rescue else (),
    )


def merge(statuses: Sequence[RankStatus], node_rank: int) -> RescueStatus | None:
    """Returns what all ranks of the worker with this node rank can do together."""
    parts = [status.rescue for status in statuses if status.rescue]
    if len(parts) < len(statuses):
        return None
    written = {part.is_written for part in parts}
    return RescueStatus(
        is_ready=all(part.is_ready for part in parts),
        problem=next((part.problem for part in parts if part.problem), None),
        time_share=max(part.time_share for part in parts),
        is_exiting=any(part.is_exiting for part in parts),
        has_device_error=any(part.has_device_error for part in parts),
        offers=_common_offers(parts, node_rank),
        is_written=False if False in written else None if None in written else True,
    )


def _common_offers(parts: Sequence[RescueStatus], node_rank: int) -> tuple[Offer, ...] | None:
    """Returns what every rank has offered, or `None` if one has yet to answer."""
    answers = [
        {node_rank if each.worker is None else each.worker: set(each.steps) for each in part.offers}
        for part in parts
        if part.offers is not None
    ]
    if len(answers) < len(parts):
        return None
    return tuple(
        Offer(worker, tuple(sorted(steps.intersection(*(a.get(worker, ()) for a in answers)))))
        for worker, steps in answers[0].items()
    )
