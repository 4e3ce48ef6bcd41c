"""Finds the nodes that a job's pods should avoid, since its ranks have failed there."""

from collections import Counter

from laststep_operator.api.status import TrainingJobStatus

FAILURES_TO_AVOID_A_NODE = 2


def failing_nodes(status: TrainingJobStatus) -> dict[str, float]:
    """Returns the nodes on which the job's ranks keep failing, each with its last failure time."""
    # NCCL aborts the ranks that wait for a faulty one, so that signal says nothing of a node.
    ends = (end for end in status.history if end.cause == "RankFailed" and end.signal != "SIGABRT")
    failed = [(end.node, end.time) for end in ends if end.node]
    counts = Counter(node for node, _ in failed)
    return {n: time.timestamp() for n, time in failed if counts[n] >= FAILURES_TO_AVOID_A_NODE}
