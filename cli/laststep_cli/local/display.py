"""Shows a local run: the ranks' output, the job's events, and a progress bar below both."""

import contextlib
import os
import time
from types import TracebackType
from typing import IO, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from laststep_cli.terminal import plain
from laststep_operator.api.status import TrainingJobStatus
from laststep_operator.plan.actions import Event

_STYLES = {"Notice": "yellow", "Preempted": "yellow", "Committed": "green", "Succeeded": "green"}
_METRICS_SHOWN = 3


class Display:
    """Writes a local run's output. As a context manager, it shows a progress bar on a terminal."""

    def __init__(self, name: str, out: IO[str], errors: IO[str]) -> None:
        self._out, self._errors = out, errors
        self._console = Console(file=self._out, highlight=False)
        self._began = time.monotonic()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[state]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task(name, total=None, state="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def show(self, status: TrainingJobStatus, total: int | None) -> None:
        """Updates the progress bar from the job's status. `total` is the last step, if known."""
        metrics = list(status.all_metrics().items())[:_METRICS_SHOWN]
        numbers = " ".join(f"{name} {value:.4g}" for name, value in metrics)
        training = status.message == "training"
        state = plain(numbers if training else status.message)[:60]
        self._bar.update(self._task, completed=status.step, total=total, state=state)

    def print_event(self, event: Event) -> None:
        """Prints one of the job's events, coloured by its type and reason."""
        style = "red" if event.type == "Warning" else _STYLES.get(event.reason, "cyan")
        self.say(event.message, "dim" if event.routine else style)

    def say(self, message: str, style: str = "bold") -> None:
        """Prints a line of laststep's own, with the time since the run began."""
        stamp = f"[laststep {time.monotonic() - self._began:5.1f}s] "
        # A reader that has gone away, as `head` does, must not cost the job its save.
        with contextlib.suppress(OSError):
            line = Text.assemble((stamp, "dim"), (plain(message), style))
            self._console.print(line, soft_wrap=True)

    def rank_stdout(self, data: bytes) -> None:
        """Forwards what the ranks wrote to their standard output."""
        self._forward(data, self._out)

    def rank_stderr(self, data: bytes) -> None:
        """Forwards what the ranks wrote to their standard error."""
        self._forward(data, self._errors)

    def _forward(self, data: bytes, stream: IO[str]) -> None:
        """Writes the ranks' output above the progress bar, or unchanged if there is no bar."""
        with contextlib.suppress(OSError):
            if self._console.is_interactive and stream.isatty():
                text = data.decode(errors="replace").strip("\r\n")
                self._console.print(Text.from_ansi(text), soft_wrap=True)
            else:
                with os.fdopen(stream.fileno(), "wb", closefd=False) as raw:
                    raw.write(data)
