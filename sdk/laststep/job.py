"""`join` and the `Job` that it returns: the training thread's side of `rank.Rank`."""

from __future__ import annotations

import contextlib
import operator
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from laststep._adapters.base import Adapter
from laststep._loop import frames
from laststep._loop.exit_hook import ExitHook
from laststep._loop.steps import SECOND_LOOP, Loop, Steps
from laststep._resume_check import drill_probe
from laststep._resume_check.recorder import ResumeCheck
from laststep._runtime import current_job, run_ahead
from laststep._runtime.blocking_io import BlockingIO
from laststep._runtime.collective_timeouts import CollectiveTimeouts
from laststep._runtime.peers import Peers
from laststep._runtime.rank_io import SaveRequest
from laststep._runtime.session import RankSession
from laststep._runtime.standalone import Standalone
from laststep._runtime.training_thread import TrainingThread
from laststep._saving import best as best_checkpoint
from laststep._saving.best import Criterion
from laststep._saving.checkpointer import Checkpointer
from laststep._shutdown.rank import hold_sigterm
from laststep._telemetry import metrics as metric_values
from laststep._telemetry.logger_queue import LoggerQueue
from laststep.checkpoint import Checkpoint, State
from laststep.errors import Interrupted, SaveFailed, UsageError
from laststep.loggers import Logger
from laststep.train_state import TrainState
from laststep_common import stack_dump
from laststep_common.formats.drill import DIRECTORY_VARIABLE
from laststep_common.protocol import messages
from laststep_common.protocol.messages import End, RankOrders, printable


def join(state: State, *, step: int = 0, best: tuple[str, str] | None = None) -> Job:
    """Join the job, once on every rank, and load its checkpoint into `state` if there is one.

    `step` is the count to begin at when there is none, for a run that was begun elsewhere.
    `best` is the metric and the mode that choose `job.best`, as in `("val_loss", "min")`.
    Outside a TrainingJob the script trains from the start, and only its best checkpoint is saved.
    """
    if not (callable(getattr(state, "save", None)) and callable(getattr(state, "load", None))):
        raise UsageError(
            f"join() needs an object with save(checkpoint) and load(checkpoint), such as "
            f"laststep.torch.State(model=model, optimizer=optimizer), not {type(state).__name__}"
        )
    job, criterion = Job(state, _count(step, "step")), best_checkpoint.parse(best)
    if isinstance(state, Adapter):
        rank = job._rank  # not the job, which holds the state
        state.current_step = lambda: rank.step
        state.on_join()
    if (socket_path := os.environ.get(messages.SOCKET_VARIABLE)) is None:
        job._begin_outside(criterion)
    else:
        job._begin(socket_path, criterion, sys._getframe(1))
    current_job.joined(job)
    return job


def _count(value: int, name: str) -> int:
    count = operator.index(value)
    if count < 0:
        raise ValueError(f"{name} must not be negative, and is {count}")
    return count


class Job:
    """One rank's handle on the job. Only the training thread calls its methods."""

    def __init__(self, state: State, step: int) -> None:
        self._session = session = RankSession(step)
        self.rank, self.world_size = session.index, session.world_size
        self.checkpoint: Checkpoint | None = None
        """What this attempt resumed from."""
        self._rank, self._lock = session.rank, session.lock
        self._state, self._checkpointer = state, Checkpointer(state, session)
        self._check = ResumeCheck(state, session)
        self._pid = os.getpid()
        self._timeouts = CollectiveTimeouts()
        self._io = BlockingIO(session, self._checkpointer, self._check, self._timeouts)
        self._thread = TrainingThread(self._rank, self._io)
        self._wait_for_device: Callable[[], None] | None = None
        self._outside: Standalone | None = None
        self._exit_hook: ExitHook | None = None
        self._listeners: list[Callable[[int, Mapping[str, Any]], None]] = []
        self._probe: drill_probe.Probe | None = None
        self._sections: set[str] = set()
        # Weak, since a cycle would keep the state's memory after the script has dropped the job.
        self._loop: Callable[[], Loop | None] = lambda: None
        self._looped = self._announced = self._stepped = False

    @property
    def step(self) -> int:
        """The count of completed steps."""
        return self._rank.step

    @property
    def train_state(self) -> TrainState:
        return self._session.train_state

    @property
    def done(self) -> bool:
        """Whether the loop has ended, in this attempt or in the one that it resumed."""
        return self._rank.end is not None

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint of those given metrics. Waits until `save` has been judged."""
        loop = self._loop()
        if loop and not self.done:
            loop.catch_up(sys._getframe())
        if self._outside:
            return self._outside.best()
        return self._checkpointer.best(self._io.run(self._thread.wait_for_best()))

    def steps(self, total: int | None = None) -> Steps:
        """The training loop: yields `step`, and counts one for each iteration that completes."""
        if self._looped:
            raise UsageError(SECOND_LOOP)
        total = None if total is None else _count(total, "total")
        self._looped = True
        with self._lock:
            self._rank.set_total(total)
        remaining = 0 if self.done else total and max(total - self.step, 0)
        resumable = self._rank.orders.directory is not None
        loop = Loop(self, self._state, sys._getframe(1), resumable=resumable)
        self._loop = weakref.ref(loop)
        return Steps(loop, remaining)

    def _announce_loop(self) -> None:
        if self._announced:
            return
        self._announced = True
        if isinstance(self._state, Adapter):
            self._state.on_loop_start()
        self._check.loop_begins()

    def _begin_loop(self, asked_from: Iterable[frames.Position]) -> None:
        self._announce_loop()
        if self._exit_hook:
            self._exit_hook.trains_at(asked_from)
        if self._rank.total is not None and self.step >= self._rank.total:
            self._finish("total")

    def advance(self) -> bool:
        """Count one completed step. `False` means a stop; an interruption raises `Interrupted`."""
        if self._wait_for_device:
            self._wait_for_device()
        with self._lock:
            if self._rank.count_plain_step():
                return True
        return self._advance_slow_path()

    def _advance_slow_path(self) -> bool:
        self._check_usable()
        rank = self._rank
        if self._stopped:
            return False
        if self._outside and not rank.stop_decided and (stop := self._outside.poll_stop()):
            rank.decide_stop(stop)
        self._inspect_step()
        checks_every_step = self._probe or (self._outside and self._outside.peers)
        self._io.run(self._thread.end_step(0 if checks_every_step else self._check.next_step))
        if not self._stepped and not self.done:
            self._stepped = True
            self._session.watch_collectives()
            if not self._outside:
                self._timeouts.lift()  # of the groups that were made since `join`
                self._wait_for_device = run_ahead.limiter(self._state)
            self._checkpointer.prepare()
            if self._exit_hook and not self._looped:
                self._exit_hook.trains_at(map(frames.position, frames.stack(sys._getframe(2))))
        return not self._stopped

    def _inspect_step(self) -> None:
        """Check the step that is about to be counted."""
        if not self._stepped and isinstance(self._state, Adapter):
            self._state.check_first_step()
        if self._probe:
            self._probe.stepped(self.step + 1)
        self._check.stepped(self.step + 1)

    @property
    def _stopped(self) -> bool:
        return self._rank.end == "stop"

    def finish(self) -> None:
        """End the loop here, on all ranks, with a final checkpoint."""
        if loop := self._loop():
            loop.finish()
        else:
            self._finish("finish")

    def _finish_iteration(self, trained: bool) -> None:
        """End the loop within an iteration, which counts if any rank has `trained` in it."""
        self._check_usable()
        if self.done:
            return
        # A rank without an optimizer cannot tell, and ranks must end at the same count.
        if not self._outside and (peers := Peers.of_process_group(self._session.token)):
            trained = peers.vote("last-iteration", trained)
        if trained:
            self._inspect_step()
        self._finish("finish", count=trained)

    def _finish(self, end: End, *, count: bool = False) -> None:
        self._check_usable()
        self._io.run(self._thread.finish(end, count=count))

    def stop(self, reason: str = "stopped") -> None:
        """Have all ranks leave the loop at one step, two from now. Any one rank may call it."""
        self._check_usable()
        reason = printable(str(reason))
        if not self._outside:
            self._io.run(self._thread.stop(reason))
        elif stop := self._rank.ask_to_stop(reason):
            self._rank.decide_stop(self._outside.propose_stop(stop))

    def save(self, metrics: Mapping[str, Any] | None = None, only_if_best: bool = False) -> None:
        """Save, on all ranks: inside `steps()` when this iteration ends, and otherwise at once."""
        self._check_usable()
        metrics = metrics or {}
        request = SaveRequest(metric_values.read_now(metrics), only_if_best, frozenset(metrics))
        loop = self._loop()
        if loop and loop.in_iteration and not self.done:
            with self._lock:
                self._thread.defer_save(request)
        else:
            self._io.run(self._thread.save_now(request))

    def report(self, **metrics: Any) -> None:
        """Show numbers, or tensors of one element, in the job's status. Never blocks."""
        metrics = metric_values.all_local(metrics)
        self._session.metrics.update(metrics)
        for listener in self._listeners:
            listener(self._rank.step, metrics)

    def log_to(self, logger: Logger) -> None:
        """Send rank 0's reports to a logger too, as one run across all attempts."""
        if self.rank == 0 and not self._probe:  # a drill's runs are not the user's
            run = self._rank.orders.run or uuid.uuid4().hex
            feed = LoggerQueue(logger, run, lambda: self._rank.step, lambda: not self.done)
            self._listeners.append(feed.offer)

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a part of the script, such as an evaluation, and give it a timeout of its own."""
        if name not in self._sections:
            metric_values.check_name(name, "a section")
            if len(self._sections) >= messages.MAX_SECTIONS:
                raise ValueError(
                    f"a job has at most {messages.MAX_SECTIONS} section names; {name!r} is one "
                    f"more. Leave step and epoch numbers out of them"
                )
            self._sections.add(name)
        began = time.monotonic()
        try:
            with self._rank.activity(f"section:{name}"):
                yield
        finally:
            self._session.time_breakdown.add_to_section(name, time.monotonic() - began)

    def _begin_outside(self, criterion: Criterion | None) -> None:
        self._outside = Standalone(self._state, self.rank, self.world_size, criterion)
        self.rank, self.world_size = self._outside.identity
        self._io.use_standalone(self._outside)
        self._rank.apply_orders(RankOrders(gate="open"))

    def _begin(self, socket_path: str, criterion: Criterion | None, caller: FrameType) -> None:
        rank = self._rank
        stack_dump.print_on_signal()
        self._session.connect(socket_path)
        os.register_at_fork(after_in_child=self._disown)
        self._io.run(self._thread.pass_start_barrier())
        hold_sigterm()
        self._timeouts.lift()
        if criterion:
            self._checkpointer.require_criterion(criterion)
        self._exit_hook = ExitHook(self, caller)
        self._session.time_breakdown.start()
        self.checkpoint = self._checkpointer.load()
        self.train_state.step = rank.step
        self._check.joined(self.checkpoint)
        if directory := os.environ.get(DIRECTORY_VARIABLE):
            self._start_probe(directory)
        if self.done:
            self._timeouts.restore()
            rank.mark_done()
        else:
            self._checkpointer.prepare()

    def _restored(self) -> None:
        """For the adapter of a framework that does its loading after `join`, once that is done."""
        if self.checkpoint:
            self._session.time_breakdown.book_as_restore()

    def _start_probe(self, directory: str) -> None:
        rank, self._probe = self._rank, drill_probe.Probe(directory, self.rank, self._state)
        self._listeners.append(self._probe.reported)
        self._probe.joined(rank.step)
        with self._lock:
            rank.set_step_limit(self._probe.last_step())

    @property
    def _request(self) -> SaveRequest | None:
        """The script's request for a save that waits for the end of the current step, if any."""
        return self._thread.deferred_request

    @property
    def _ended_by(self) -> Interrupted | SaveFailed | None:
        """The exception that has ended the attempt, which every later call raises again."""
        return self._thread.ended_by

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("only the process that called join() may use the job, not a fork")
        if self._ended_by is not None:
            raise self._ended_by

    def _disown(self) -> None:
        self._lock = threading.Lock()  # another thread may have held it at the fork
        self._rank.check_at(0)
