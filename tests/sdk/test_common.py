"""The backoff and the log-once helper that all packages share."""

import logging

from laststep_common.backoff import backoff_seconds
from laststep_common.log_once import LogOnce


def test_a_backoff_doubles_from_its_first_pause_up_to_its_longest():
    pauses = [backoff_seconds(failures, 0.5, 3) for failures in (0, 1, 2, 3, 4, 10**6)]
    assert pauses == [0, 0.5, 1, 2, 3, 3]


def test_a_problem_is_logged_again_only_after_it_has_ended(caplog):
    once = LogOnce(logging.getLogger("test"))
    assert not once.reset()
    for key in "disk", "store", "disk":
        once.warning(key, "%s is away", key)
    assert once.reset(keep=["store"])
    for key in "disk", "store":
        once.warning(key, "%s is away again", key)
    assert caplog.messages == ["disk is away", "store is away", "disk is away again"]
