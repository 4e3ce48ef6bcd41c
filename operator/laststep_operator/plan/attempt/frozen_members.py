"""Finds the members whose processes have stopped running, although their nodes live."""

from laststep_operator.plan.snapshot import JobSnapshot


def find(snapshot: JobSnapshot) -> list[int]:
    """Returns the node ranks of the frozen members. The caller checks that no rank advances.

    A member is frozen if its sidecar says so of its launcher, or if the sidecar has lost its lease
    and a member that is stuck says so of the sidecar. A lost lease alone is not enough, since only
    the sidecar may have crashed or been cut off from the store.
    """
    members, alive = snapshot.attempt.members if snapshot.attempt else (), snapshot.records.alive
    stalls = {uid: report.stall for uid, report in zip(members, snapshot.reports, strict=True)}
    named = {peer for uid, stall in stalls.items() if uid in alive for peer in stall.frozen_peers}
    return [
        node_rank
        for node_rank, uid in enumerate(members)
        if (stalls[uid].is_launcher_frozen if uid in alive else uid in named)
    ]
