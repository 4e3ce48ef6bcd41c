"""`join` and the `Job` that it returns: the training thread's side of `rank.Rank`."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from laststep import main_stack, probe, protocol
from laststep import metrics as metric_values
from laststep.adapter import Adapter
from laststep.checkpoint import Checkpoint, State
from laststep.errors import Interrupted, SaveFailed, UsageError
from laststep.feed import Feed
from laststep.keeper import Keeper, Wish
from laststep.loggers import Logger
from laststep.loop import SECOND_LOOP, Steps
from laststep.member import Member
from laststep.protocol import End, RankOrders, Save, printable
from laststep.resume_check import ResumeCheck
from laststep.standalone import StopChannel
from laststep.train_state import TrainState


def join(state: State, *, step: int = 0) -> Job:
    """Join the job, once on every rank, and load its checkpoint into `state` if there is one.

    `step` is the count to begin at when there is none, for a run that was begun elsewhere.
    Outside a TrainingJob nothing is loaded or saved, and the script simply trains.
    """
    if not (callable(getattr(state, "save", None)) and callable(getattr(state, "load", None))):
        raise UsageError(
            f"join() needs an object with save(checkpoint) and load(checkpoint), such as "
            f"laststep.torch.State(model=model, optimizer=optimizer), not {type(state).__name__}"
        )
    job = Job(state, _count(step, "step"))
    if isinstance(state, Adapter):
        state.on_join()
    job._begin(os.environ.get(protocol.SOCKET_VARIABLE))
    return job


def _count(value: int, name: str) -> int:
    count = operator.index(value)
    if count < 0:
        raise ValueError(f"{name} must not be negative, and is {count}")
    return count


class Job:
    """One rank's handle on the job. Only the training thread calls its methods."""

    def __init__(self, state: State, step: int) -> None:
        self._member = member = Member(step)
        self.rank, self.world_size = member.index, member.world_size
        self.checkpoint: Checkpoint | None = None
        """What this attempt resumed from."""
        self._rank, self._lock = member.rank, member.lock
        self._counters = vars(member.train_state)  # `advance` has no time for its checks
        self._state, self._keeper = state, Keeper(state, member)
        self._check = ResumeCheck(state, member)
        self._pid = os.getpid()
        self._stops: StopChannel | None = None
        self._listeners: list[Callable[[int, Mapping[str, Any]], None]] = []
        self._probe: probe.Probe | None = None
        self._sections: set[str] = set()
        self._wish: Wish | None = None
        self._interruption: str | None = None
        self._looped = self._looping = self._stepped = False

    @property
    def step(self) -> int:
        """The count of completed steps."""
        return self._rank.step

    @property
    def train_state(self) -> TrainState:
        return self._member.train_state

    @property
    def done(self) -> bool:
        """Whether the loop has ended, in this attempt or in the one that it resumed."""
        return self._rank.end is not None

    @property
    def best(self) -> Checkpoint | None:
        """The best checkpoint by `checkpoint.best`. Waits until `save` has been judged."""
        return self._keeper.best()

    def steps(self, total: int | None = None) -> Steps:
        """The training loop: yields `step`, and counts one for each iteration that completes."""
        if self._looped:
            raise UsageError(SECOND_LOOP)
        total = None if total is None else _count(total, "total")
        self._looped = True
        with self._lock:
            self._rank.total, self._rank.attention = total, 0
            if self._rank.end == "total" and (total is None or total > self.step):
                self._rank.end = None
        remaining = 0 if self.done else total and max(total - self.step, 0)
        return Steps(self._steps(total), remaining, self._on_break)

    def _steps(self, total: int | None) -> Iterator[int]:
        if total is not None and self.step >= total:
            self._finish("total")
        self._looping = True
        try:
            while not self.done:
                step = self.step
                yield step
                if self.step != step:
                    raise UsageError("job.steps() counts the steps: remove job.advance() from it")
                if not self.done:
                    self.advance()
        finally:
            self._looping = False

    def _on_break(self) -> None:
        try:
            self.finish()
        except BaseException:
            # Python ignores what is raised here, and the script would run on as if all were well.
            traceback.print_exc()
            os._exit(1)

    def advance(self) -> bool:
        """Count one completed step. `False` means a stop; an interruption raises `Interrupted`."""
        rank = self._rank
        with self._lock:
            if rank.step + 1 < rank.attention:
                self._counters["step"] = rank.step = rank.step + 1
                return True
        return self._advance_attentively()

    def _advance_attentively(self) -> bool:
        self._check_usable()
        rank = self._rank
        if self._stopped:
            return False
        if self._stops and not rank.stop_decided and (stop := self._stops.poll()):
            rank.stop, rank.stop_decided = stop, True
        if not self._stepped and isinstance(self._state, Adapter):
            self._state.check_first_step()
        if self._probe:
            self._probe.stepped(rank.step + 1)
        self._check.stepped(rank.step + 1)
        wish, self._wish = self._wish, None
        with self._lock:
            self._counters["step"] = rank.step = rank.step + 1
            self._member.wait_until(lambda: not rank.fenced, for_round=True)
            save, only_wished = rank.arrive(manual=wish is not None)
            rank.attention = min(rank.attention, self._check.next_step)
            if self._probe or (self._stops and self._stops.shared):
                rank.attention = 0
            if rank.activity in ("startup", "done"):
                rank.activity = "step"
        if save:
            self._save(
                save, Wish(wish.metrics, wish.only_if_best and only_wished) if wish else None
            )
        if not self._stepped and not self.done:
            self._stepped = True
            self._member.watch_collectives()
            self._keeper.prepare()
        return not self._stopped

    @property
    def _stopped(self) -> bool:
        return self._rank.end == "stop"

    def finish(self) -> None:
        """End the loop here, on all ranks, with a final checkpoint."""
        self._finish("finish")

    def _finish(self, end: End) -> None:
        self._check_usable()
        if self.done:
            return
        wish, self._wish = self._wish, None
        with self._lock:
            save = self._rank.finish(end)
        self._save(save, wish and Wish(wish.metrics))

    def stop(self, reason: str = "stopped") -> None:
        """Have all ranks leave the loop at one step, two from now. Any one rank may call it."""
        self._check_usable()
        rank = self._rank
        with self._lock:
            if rank.end or rank.stop_decided:
                return
            rank.ask_to_stop(printable(str(reason)))
            rank.attention = 0
            if self._stops and rank.stop:
                rank.stop, rank.stop_decided = self._stops.propose(rank.stop), True
            self._member.wait_until(lambda: rank.stop_answered, for_round=True)

    def save(self, metrics: Mapping[str, Any] | None = None, only_if_best: bool = False) -> None:
        """Save, on all ranks: inside `steps()` when this iteration ends, and otherwise at once."""
        self._check_usable()
        wish = Wish(metric_values.read_now(metrics or {}), only_if_best)
        with self._lock:
            if self._looping and not self.done:
                self._wish, self._rank.attention = wish, 0
                return
            save = self._rank.begin_save("manual")
        self._save(save, wish)

    def report(self, **metrics: Any) -> None:
        """Show numbers, or tensors of one element, in the job's status. Never blocks."""
        self._member.metrics.update(metrics)
        for listener in self._listeners:
            listener(self._rank.step, metrics)

    def log_to(self, logger: Logger) -> None:
        """Send rank 0's reports to a logger too, as one run across all attempts."""
        if self.rank == 0 and not self._probe:  # a drill's runs are not the user's
            run = self._rank.orders.run or uuid.uuid4().hex
            feed = Feed(logger, run, lambda: self._rank.step, lambda: not self.done)
            self._listeners.append(feed.offer)

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a part of the script, such as an evaluation, and give it a timeout of its own."""
        if name not in self._sections:
            metric_values.check_name(name, "a section")
            if len(self._sections) >= protocol.MAX_SECTIONS:
                raise ValueError(
                    f"a job has at most {protocol.MAX_SECTIONS} section names; {name!r} is one "
                    f"more. Leave step and epoch numbers out of them"
                )
            self._sections.add(name)
        began = time.monotonic()
        try:
            with self._member.activity(f"section:{name}"):
                yield
        finally:
            self._member.timesheet.add_to_section(name, time.monotonic() - began)

    def _begin(self, socket_path: str | None) -> None:
        rank = self._rank
        if socket_path is None:
            self._stops = StopChannel()
            rank.hear(RankOrders(gate="open"))
            return
        main_stack.print_on_signal()
        self._member.connect(socket_path)
        os.register_at_fork(after_in_child=self._disown)
        with self._lock:
            self._member.wait_until(lambda: rank.orders.gate != "closed")
        if rank.orders.gate == "dismissed":
            raise Interrupted
        self._member.timesheet.start()
        self.checkpoint = self._keeper.load()
        self.train_state.step = rank.step
        self._check.joined(self.checkpoint)
        if directory := os.environ.get(probe.DIRECTORY_VARIABLE):
            self._start_probe(directory)
        if self.done:
            rank.activity = "done"
        else:
            self._keeper.prepare()

    def _restored(self) -> None:
        """For the adapter of a framework that does its loading after `join`, once that is done."""
        if self.checkpoint:
            self._member.timesheet.book_as_restore()

    def _start_probe(self, directory: str) -> None:
        rank, self._probe = self._rank, probe.Probe(directory, self.rank, self._state)
        self._listeners.append(self._probe.reported)
        self._probe.joined(rank.step)
        with self._lock:
            rank.limit = self._probe.last_step()

    def _save(self, save: Save, wish: Wish | None) -> None:
        rank = self._rank
        self._keeper.save(save, wish)
        self._check.saved(save)
        with self._lock:
            rank.attention = min(rank.attention, self._check.next_step)
        if save.interrupts:
            self._interruption, rank.attention, rank.activity = save.reason, 0, "done"
            raise Interrupted(save.reason)
        if save.end:
            if error := rank.orders.save_error:
                raise SaveFailed(f"the last checkpoint, of step {save.step}, failed: {error}")
            rank.activity = "done"

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise UsageError("only the process that called join() may use the job, not a fork")
        if self._interruption is not None:
            raise Interrupted(self._interruption)

    def _disown(self) -> None:
        self._lock = threading.Lock()  # another thread may have held it at the fork
        self._rank.attention = 0
