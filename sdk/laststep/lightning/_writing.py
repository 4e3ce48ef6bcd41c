"""Has Lightning write its checkpoint file, and decides whether training can survive a failure."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from laststep._adapters import trainers
from laststep.torch._trainers.framework_files import save_only_data


def keep_own_path(strategy: Any, path: Path, patches: trainers.Patches) -> None:
    """Keeps `ModelParallelStrategy` from replacing this rank's checkpoint `path` by rank 0's.

    The paths differ if only some pods have the checkpoint in memory.
    """

    def broadcast(method: Callable[..., Any], obj: Any, src: int = 0) -> Any:
        received = method(obj, src)  # ranks of an earlier release wait in this collective
        return obj if isinstance(obj, (str, Path)) and Path(obj) == path else received

    patches.wrap(strategy, "broadcast", broadcast)


def write(trainer: Any, path: Path) -> Exception | None:
    """Calls `trainer.save_checkpoint(path)`, which all ranks must do together.

    It returns `None`, or the error if only the writing of the file failed, since training can then
    go on. Any other error is raised, because this rank may have left the others waiting in a
    collective.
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
        keep_own_path(trainer.strategy, path, patches)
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
