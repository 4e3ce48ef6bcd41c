"""Decides from the sidecars' reports of unanswered probes which pods count as unreachable.

A sidecar that is cut off itself finds all others silent, so one report alone proves little.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from laststep_operator.plan.objects import Pod
from laststep_store.schema.record_cache import RecordCache

# If more of the members' nodes are silent, or more than half, the network is the likelier cause.
MAX_SILENT_NODES = 4


def unreachable(
    pods: Mapping[str, Pod], members: Collection[str], records: RecordCache
) -> dict[str, list[Pod]]:
    """Returns the UID of each unreachable pod, with the pods that report it as silent.

    It takes witnesses on two nodes. One is enough if the members have only two nodes, or if the pod
    is listed as unreachable already, unless the pod has reported the same of that witness.
    """
    accused: dict[str, list[Pod]] = defaultdict(list)
    for uid, report in records.reports.items():
        if report.silent_peers and uid in pods and uid in records.alive:
            for silent in pods.keys() & report.silent_peers:
                accused[silent].append(pods[uid])
    if not accused:
        return {}
    nodes = {pods[uid].node for uid in members if uid in pods}

    def is_enough(witness: Pod, uid: str) -> bool:
        is_mutual = pods[uid] in accused.get(witness.uid, ())
        is_only_one = len(nodes) == 2 and witness.uid in members
        return (is_only_one or uid in records.peers.unreachable) and not is_mutual

    found = {
        uid: witnesses
        for uid, witnesses in accused.items()
        if not pods[uid].termination
        and (len({w.node for w in witnesses}) > 1 or any(is_enough(w, uid) for w in witnesses))
    }
    silent_nodes = {pods[uid].node for uid in found if uid in members}
    if len(silent_nodes) > min(MAX_SILENT_NODES, len(nodes) / 2):
        return {uid: witnesses for uid, witnesses in found.items() if uid not in members}
    return found
