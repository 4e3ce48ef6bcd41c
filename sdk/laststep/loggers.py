"""Where `job.report` can also go: `job.log_to(TensorBoard("runs/gpt"))`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from laststep._adapters.packages import require


class Logger(Protocol):
    """Used on rank 0 alone, on a thread of its own, with rising steps."""

    def open(self, run: str, step: int) -> None:
        """`run` is the same in every attempt. This one begins at `step`."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, interrupted: bool) -> None: ...


class TensorBoard:
    """Needs the `tensorboard` package, and a directory that outlives the pod."""

    def __init__(self, directory: str | Path) -> None:
        self._directory = str(directory)
        self._events = require("tensorboard.compat.proto.event_pb2")
        self._writers = require("tensorboard.summary.writer.event_file_writer")

    def open(self, run: str, step: int) -> None:
        self._writer = self._writers.EventFileWriter(self._directory)
        # TensorBoard then drops what a lost attempt logged from this step on.
        restart = self._event(step)
        restart.session_log.status = self._events.SessionLog.START
        self._writer.add_event(restart)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        event = self._event(step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self, interrupted: bool) -> None:
        self._writer.close()

    def _event(self, step: int) -> Any:
        return self._events.Event(step=step, wall_time=time.time())


class WandB:
    """Needs the `wandb` package. The arguments are those of `wandb.init`."""

    def __init__(self, **arguments: Any) -> None:
        self._wandb = require("wandb")
        self._arguments = arguments

    def open(self, run: str, step: int) -> None:
        given_id = os.environ.get("WANDB_RUN_ID")
        self._run = self._wandb.init(
            **{"id": given_id or run, "resume": "allow", **self._arguments}
        )
        # Steps cannot be taken back there, so those that are repeated are not sent again.
        # Online the server knows how far the run got. Offline, a file beside the runs has to.
        self._mark = Path(self._run.dir).parents[1] / f"laststep-{self._run.id}.step"
        self._next = self._run.step
        if self._run.offline and self._mark.exists():
            self._next = int(self._mark.read_text())

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step < self._next:
            return
        if self._run.offline:
            draft = self._mark.with_suffix(".tmp")
            draft.write_text(str(step + 1))
            draft.replace(self._mark)
        self._run.log(dict(metrics), step=step, commit=True)

    def close(self, interrupted: bool) -> None:
        if interrupted:
            self._run.mark_preempting()
        self._run.finish(exit_code=int(interrupted))
