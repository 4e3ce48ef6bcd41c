"""Computes how long a step, a save or another activity of a rank may take before it is a hang."""

from collections.abc import Mapping

from laststep_store.schema.records import CheckpointState, Policy

LEAST_SECONDS = 600.0
"""The shortest timeout that is derived from measurements."""
UNSEEN_SECONDS = 3600.0
"""The timeout of an activity that has not been measured yet."""
MARGIN = 5
"""The factor between an activity's longest measured duration and its default timeout."""


def activity_timeout(activity: str, policy: Policy, longest: Mapping[str, float]) -> float:
    """Returns how many seconds a step, a save or another activity may take before it is a hang.

    That is the timeout in the job's spec, if it has one. Otherwise it is derived from `longest`,
    which holds the longest time that each activity has taken so far.
    """
    if activity in policy.timeouts:
        return policy.timeouts[activity]
    if activity in longest:
        # Background saves say nothing of how long a blocking one takes, and an early resume says
        # nothing of a late one.
        least = UNSEEN_SECONDS if activity in ("save", "restore") else LEAST_SECONDS
        return max(least, MARGIN * longest[activity])
    return UNSEEN_SECONDS


def background_save_timeout(policy: Policy, checkpoint_state: CheckpointState) -> float:
    """Returns after how many seconds the ranks give up a save that runs in the background.

    The default grows with the recent saves. That includes saves that timed out, so the next save
    gets more time.
    """
    seen = (MARGIN * outcome.seconds for outcome in checkpoint_state.outcomes)
    return policy.timeouts.get("save") or max([UNSEEN_SECONDS, *seen])
