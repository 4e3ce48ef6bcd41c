"""What the library raises."""

from laststep_common.protocol.messages import INTERRUPTED_EXIT_CODE


class Interrupted(SystemExit):
    """The attempt is over, and the job will go on from its checkpoint. Let it propagate."""

    def __init__(self, reason: str = "preemption") -> None:
        super().__init__(INTERRUPTED_EXIT_CODE)
        self.reason = reason


class SaveFailed(RuntimeError):
    """A save has failed, and the script cannot go on without it."""


class UsageError(RuntimeError):
    """The script uses the library in a way that cannot work. The message says what to change."""
