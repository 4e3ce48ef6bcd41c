"""Lets a job save and resume torchtitan's Trainer.

`python -m laststep.torchtitan` takes the place of `python -m torchtitan.train`. A script that
builds the Trainer by itself calls `attach`.
"""

from __future__ import annotations

from typing import Any

from laststep._adapters.trainers import in_job
from laststep.torchtitan._run import Run

__all__ = ["attach"]


def attach(trainer: Any) -> None:
    """Makes the Trainer's `train()` join the job, resume its checkpoint, and save when it is due.

    Outside a TrainingJob it does nothing.

    Args:
        trainer: A `torchtitan.trainer.Trainer`, or one of a subclass.

    Example:
        ```python
        trainer = config.build()
        laststep.torchtitan.attach(trainer)
        trainer.train()
        ```
    """
    if in_job() and not isinstance(vars(trainer).get("train"), Run):
        trainer.train = Run(trainer, trainer.train)
