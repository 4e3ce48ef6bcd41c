"""Has Lightning write its checkpoint, and tells a failed write from a failed collective."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from laststep._adapters import trainers
from laststep.torch._trainers.framework_files import save_only_data


def write(trainer: Any, path: Path) -> Exception | None:
    """Writes the Trainer's checkpoint, on all ranks together.

    Returns the error of a write that failed while all ranks still went through the same
    collectives, so that training can go on. Any other error is raised: Lightning gathers state and
    runs the script's hooks between collectives, and one rank may have left the others waiting.
    """
    failures: list[Exception] = []

    def hold_failure(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            method(*args, **kwargs)
        except Exception as failure:
            failures.append(failure)

    writer = trainer.strategy.checkpoint_io
    with trainers.Patches() as patches:
        patches.wrap(writer, "save_checkpoint", hold_failure)  # only rank 0 calls it
        for config in trainer.lr_scheduler_configs:
            save_only_data(config.scheduler, patches)
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except BaseException as failure:
            # torch.distributed.checkpoint raises this on all ranks, once they have agreed on it.
            if type(failure).__name__ != "CheckpointException":
                raise
            failures.append(OSError(str(failure)))
    if getattr(writer, "_executor", None) is not None:
        # `AsyncCheckpointIO` returns early. This joins its thread, and it starts another.
        hold_failure(writer.teardown)
    return failures[0] if failures else None
