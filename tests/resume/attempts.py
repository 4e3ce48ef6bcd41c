"""Trains a few steps twice in this process, and compares the two records as a sidecar would."""

from pathlib import Path

from laststep._resume_check import recorder
from laststep._runtime.session import RankSession
from laststep.checkpoint import Checkpoint
from laststep_common.formats.naming import checkpoint_uuid
from laststep_common.protocol.messages import RankOrders, Save
from laststep_sidecar.worker.repeats import compare
from laststep_sidecar.worker.validation import check_series

SAVED_AT = 10
SAVE = Save(0, SAVED_AT, "periodic")


class Recorder(RankSession):
    """A member of a job, which keeps what it would send to its sidecar."""

    alone = False
    series = ()

    def publish_series(self, series):
        check_series(series)
        self.series = series


def attempt(step, *, resumed, state=None, steps=8, after_join=None, announced=False):
    """Call `step(number)` up to `steps` past the checkpoint, and return the recorded series.

    The first attempt starts from nothing and saves that checkpoint. A resumed one starts from it.
    """
    member = Recorder(SAVED_AT if resumed else 0)
    member.rank.apply_orders(RankOrders(gate="open", directory="checkpoints"))
    check = recorder.ResumeCheck(state, member)
    uuid = checkpoint_uuid(member.token, SAVE)
    check.joined(Checkpoint(Path(), "", SAVED_AT, "periodic", uuid=uuid) if resumed else None)
    try:
        if after_join:
            after_join()
        if announced:  # as by job.steps()
            check.loop_begins()
        for number in range(member.rank.step, SAVED_AT + steps):
            step(number)
            if number + 1 >= check.next_step:
                check.stepped(number + 1)
            member.rank.count_step()
            if number + 1 == SAVED_AT:
                check.saved(SAVE)
    finally:
        check.saved(Save(1, member.rank.step, "final", end="total"))
    (series,) = member.series
    return series


def differences(first, again):
    """Return the earliest step at which each item differs."""
    found = {}
    for difference in compare(first, again):
        found.setdefault(difference.item, difference.step)
    return found


def items(series):
    """Return the items that any step of the series has a digest of."""
    return {name.partition("/")[0] for record in series.steps for name in record.digests}
