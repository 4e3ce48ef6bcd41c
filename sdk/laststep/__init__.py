"""What a training script imports. Standard library only."""

from laststep import _shutdown
from laststep.checkpoint import Checkpoint, State
from laststep.errors import Interrupted, SaveFailed, UsageError
from laststep.job import Job, join
from laststep.train_state import TrainState

__all__ = [
    "Checkpoint",
    "Interrupted",
    "Job",
    "SaveFailed",
    "State",
    "TrainState",
    "UsageError",
    "join",
]

_shutdown.shield_children()
