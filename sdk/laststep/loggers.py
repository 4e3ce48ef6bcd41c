"""Sends what a script passes to `job.report` to TensorBoard or to Weights & Biases.

Give a logger to `job.log_to`. All attempts of a job then make one run, with no step twice.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from laststep._adapters.packages import require

__all__ = ["Logger", "TensorBoard", "WandB"]


class Logger(Protocol):
    """The interface of anything that `job.log_to` takes.

    Its methods are called on rank 0 only, on a thread of their own. What `open` or `log` raises is
    logged, and training goes on.

    Example:
        ```python
        class Printer:
            def open(self, run, step):
                print(f"run {run} goes on at step {step}")

            def log(self, step, metrics):
                print(step, metrics)

            def close(self, interrupted):
                pass


        job.log_to(Printer())
        ```
    """

    def open(self, run: str, step: int) -> None:
        """Begins this attempt's logging.

        Args:
            run: An identifier that is the same in every attempt of the job.
            step: The step at which this attempt begins. A lost attempt may have logged later ones.
        """

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Records the metrics of one step. Within an attempt, each call has a higher step.

        Args:
            step: The value of `job.step` when the metrics were reported.
            metrics: The values, by name.
        """

    def close(self, interrupted: bool) -> None:
        """Ends this attempt's logging, when the process exits.

        Args:
            interrupted: Whether the loop has not ended, so that another attempt may follow.
        """


class TensorBoard:
    """A logger that writes TensorBoard event files. It needs the `tensorboard` package.

    When steps are repeated after a lost worker or a rollback, their new values replace the old.

    Args:
        directory: The folder for the event files, which must outlive the pod.

    Example:
        ```python
        from laststep.loggers import TensorBoard

        job.log_to(TensorBoard("/checkpoints/logs"))
        ```
    """

    def __init__(self, directory: str | Path) -> None:
        self._directory = str(directory)
        self._events = require("tensorboard.compat.proto.event_pb2")
        self._writers = require("tensorboard.summary.writer.event_file_writer")

    def open(self, run: str, step: int) -> None:
        """Opens an event file, and has TensorBoard drop older values from `step` on."""
        self._writer = self._writers.EventFileWriter(self._directory)
        # TensorBoard then drops what a lost attempt logged from this step on.
        restart = self._event(step)
        restart.session_log.status = self._events.SessionLog.START
        self._writer.add_event(restart)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Writes the step's metrics as scalars, and flushes them."""
        event = self._event(step)
        for name, value in metrics.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._writer.add_event(event)
        self._writer.flush()

    def close(self, interrupted: bool) -> None:
        """Closes the event file."""
        self._writer.close()

    def _event(self, step: int) -> Any:
        return self._events.Event(step=step, wall_time=time.time())


class WandB:
    """A logger for Weights & Biases. It needs the `wandb` package.

    When steps are repeated after a lost worker or a rollback, their old values stay, since a step
    cannot be taken back there. Offline, this needs `dir` to outlive the pod. Only offline mode has
    been tested.

    Args:
        **arguments: The arguments of `wandb.init`.

    Example:
        ```python
        from laststep.loggers import WandB

        job.log_to(WandB(project="gpt"))
        ```
    """

    def __init__(self, **arguments: Any) -> None:
        self._wandb = require("wandb")
        self._arguments = arguments

    def open(self, run: str, step: int) -> None:
        """Starts or resumes the run, whose ID is `run` unless `id` or `WANDB_RUN_ID` is given."""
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
        """Sends the step's metrics, unless an earlier attempt has already sent that step."""
        if step < self._next:
            return
        if self._run.offline:
            draft = self._mark.with_suffix(".tmp")
            draft.write_text(str(step + 1))
            draft.replace(self._mark)
        self._run.log(dict(metrics), step=step, commit=True)

    def close(self, interrupted: bool) -> None:
        """Finishes the run, and marks it as preempted if the loop has not ended."""
        if interrupted:
            self._run.mark_preempting()
        self._run.finish(exit_code=int(interrupted))
