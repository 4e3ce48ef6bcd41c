"""Finds the nodes that a job's pods should avoid, since its ranks have failed there."""

from collections import Counter

from laststep_operator.api.status import AttemptEnd, TrainingJobStatus

FAILURES_TO_AVOID_A_NODE = 2


def failing_nodes(status: TrainingJobStatus) -> dict[str, float]:
    """Returns the nodes to avoid, each with the time at which an attempt last failed there.

    One hardware fault is enough. Any other failure may be the script's, so it takes
    `FAILURES_TO_AVOID_A_NODE` of those.
    """
    failed = [(end.node, end.time) for end in status.history if end.node and _counts(end)]
    counts = Counter(node for node, _ in failed)
    marks = [(node, time) for node, time in failed if counts[node] >= FAILURES_TO_AVOID_A_NODE]
    marks += [(node, end.time) for end in status.history for node in end.faulty_nodes]
    return {node: time.timestamp() for node, time in sorted(marks)}


def _counts(end: AttemptEnd) -> bool:
    """Returns whether an attempt's end is a failure that its node may have caused."""
    # NCCL also aborts the ranks that wait for a faulty one, so that signal alone says nothing.
    is_own = end.signal != "SIGABRT" or end.gpu_error is not None
    return end.cause in ("RankFailed", "Hung") and is_own
