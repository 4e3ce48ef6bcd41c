"""Where the ranks of a local run wait, once a fault has struck their attempt."""

import pytest

from laststep_cli.local.disruptions import Disruption, Kind, Strike, hold_after
from laststep_common.protocol.messages import Decision
from laststep_store.schema.records import Rounds

UNDECIDED = Rounds("token")
SAVING = Rounds("token", answered=("notice",))
EXITING = Rounds("token", decisions=(Decision(1, 11, "preemption", interrupts=True),))


@pytest.mark.parametrize(
    ("kind", "rounds", "later", "total", "step"),
    [
        (Kind.PREEMPT, UNDECIDED, [], 100, 10),
        (Kind.PREEMPT, EXITING, [], 100, None),
        (Kind.KILL, UNDECIDED, [], 100, 10),
        (Kind.FREEZE, UNDECIDED, [], 100, 11),
        (Kind.HANDOVER, UNDECIDED, [], 100, 10),
        (Kind.HANDOVER, SAVING, [], None, None),
        (Kind.HANDOVER, SAVING, [], 100, 98),
        (Kind.HANDOVER, SAVING, [70, 50], 100, 48),
        (Kind.HANDOVER, SAVING, [11], 100, 11),
        (Kind.HANDOVER, EXITING, [50], 100, None),
    ],
)
def test_ranks_train_only_as_far_as_the_fault_needs(kind, rounds, later, total, step):
    strike = Strike(1, "token", 10, frozenset([kind]))
    planned = [Disruption(each, 0, Kind.KILL) for each in later]

    assert hold_after(strike, rounds, planned, total) == step
