"""Records a few steps after each checkpoint, so that a repeat of them can be compared.

Steps are trained a second time when an attempt is lost and the next one resumes from its last
checkpoint. Both attempts record the same steps after that checkpoint: the first four, and then
the 8th, the 16th and so on. The records travel in the rank's status. Its sidecar stores them and
compares them, in `laststep_sidecar.worker.repeats`.

Only what must be the same both times is recorded. That rules out weights and losses, which a GPU
may round differently, and all steps before the first checkpoint, which no attempt continues.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import math
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from laststep._adapters.base import Adapter
from laststep._resume_check import digests, findings
from laststep._resume_check.digests import Digest
from laststep._resume_check.step_hooks import StepHooks, learning_rates
from laststep._runtime.session import RankSession
from laststep.checkpoint import Checkpoint, State
from laststep_common.formats.naming import checkpoint_uuid
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Save, StepRecord, StepSeries

log = logging.getLogger("laststep")

OFFSETS = (1, 2, 3, *(4 << power for power in range(messages.MAX_RECORDED_STEPS - 3)))
"""The numbers of the steps after a checkpoint that are recorded, counted from 1."""
FREE_RECORDS = 64
"""How many steps an attempt may record before `STEPS_PER_RECORD` limits it."""
STEPS_PER_RECORD = 4
"""How many steps must be trained for each recorded step beyond the first `FREE_RECORDS`.

Over that budget, the steps after a checkpoint are not recorded, which bounds the cost in a job that
saves every few steps.
"""
STEADY_STEPS = 8
"""How many steps in a row must fetch equally many batches, for those to be compared."""
MAX_BATCHES_READ = 4
"""How many of a step's batches get a checksum, when it accumulates gradients over many."""

_active: ResumeCheck | None = None


def saw_batch(batch: Any) -> None:
    """Shows the resume check a batch that a loader has just given to the training loop."""
    if _active is not None:
        _active.saw_batch(batch)


class BatchCounts:
    """Counts how many batches each recent step has fetched from the data loader.

    The resume check compares a step's batches only while that number is constant. If it varies, as
    with a prefetcher or a validation pass, the batches that a step fetched may not be those that it
    trained on.
    """

    def __init__(self, first_step: int) -> None:
        self._step = first_step
        self._counts = collections.deque([0], maxlen=STEADY_STEPS)
        self._runs_ahead = False

    def add(self, step: int) -> None:
        """Counts one batch that `step` has fetched from a loader."""
        self._move_to(step)
        self._counts[-1] += 1

    def steady(self, step: int) -> int:
        """Returns how many batches each recent step up to `step` fetched, or 0 if that varied."""
        self._move_to(step)
        return 0 if self._runs_ahead or len(set(self._counts)) > 1 else self._counts[-1]

    def _move_to(self, step: int) -> None:
        if step > self._step:
            self._runs_ahead |= self._counts[-1] == 0 or step > self._step + 1
            self._counts.append(0)
            self._step = step


@dataclasses.dataclass
class _Recording:
    """The checksums of the steps after one checkpoint, while they are still being collected."""

    series: StepSeries
    start: int
    """The step of the checkpoint."""
    generators: dict[str, int]
    """The last checksum of each random generator that has changed between all recorded steps."""
    waiting: list[tuple[StepRecord, dict[str, list[Digest]]]] = dataclasses.field(
        default_factory=list
    )
    """The recorded steps whose checksums wait for a copy from the GPU to finish."""

    def next_count(self, count: int) -> int:
        """Returns the value of `job.step` at which the next step that gets checksums is complete.

        `count` is the current `job.step`. The result is `sys.maxsize` if no such step remains.
        """
        counts = (self.start + offset for offset in OFFSETS)
        return next((each for each in counts if each > count), sys.maxsize)

    def collect(self) -> None:
        """Finishes the checksums that were waiting for data from the GPU, where that has arrived.

        The completed records are appended to `series`, which is what the sidecar gets.
        """
        while self.waiting and all(d.ready for own in self.waiting[0][1].values() for d in own):
            record, parts = self.waiting.pop(0)
            arrived = {name: Digest(d.value for d in own).value for name, own in parts.items()}
            record = dataclasses.replace(record, digests=record.digests | arrived)
            self.series = dataclasses.replace(self.series, steps=(*self.series.steps, record))


class ResumeCheck:
    """Takes checksums of one rank's steps after each checkpoint, for its sidecar to compare.

    Only the training thread calls its methods, except for `saw_batch`.
    """

    def __init__(self, state: State, session: RankSession) -> None:
        self._state, self._session = state, session
        self.next_step = sys.maxsize
        """The next step count at which the job has to call `stepped`."""
        self._enabled = False
        self._thread = threading.get_ident()
        self._hooks = StepHooks()
        self._counts = BatchCounts(0)
        self._fed_by_thread = False
        self._in_set_up = True
        self._first_step = self._records = 0
        self._resumed: _Recording | None = None
        self._recordings: collections.deque[_Recording] = collections.deque(maxlen=2)
        """The steps recorded after the two newest saves, as the newest may never be committed."""
        self._batches: list[Digest] | None = None
        """The checksums of the current step's batches, or `None` if that step is not recorded."""

    def joined(self, checkpoint: Checkpoint | None) -> None:
        """Turns the check on, if this is one of the ranks that record steps for comparison.

        On a resume, it starts recording the steps after `checkpoint`.
        """
        global _active
        session, orders = self._session, self._session.rank.orders
        records = session.index in messages.recording_ranks(session.world_size)
        if session.alone or orders.directory is None or not records:
            return
        _active, self._enabled = self, True
        self._first_step = session.rank.step
        self._counts = BatchCounts(session.rank.step)
        # A run that starts from another run's checkpoint does not continue that run.
        if checkpoint and not (orders.resume and orders.resume.root):
            self._call_safely(self._begin, checkpoint.uuid, checkpoint.step)
            self._resumed = next(iter(self._recordings), None)

    def loop_begins(self) -> None:
        """Notes that training starts now, and forgets any model input captured before that.

        The script's set-up may have run the model on a dummy batch, which is no part of a step.
        """
        self._in_set_up = False
        if self._batches is not None:
            self._call_safely(self._watch_step)

    def stepped(self, step: int) -> None:
        """Takes the checksums of the step that has just ended, if it is one of those to record.

        `step` is the count of completed steps, including that one. If the next step is to be
        recorded, this installs the hooks for it.
        """
        self._in_set_up = False
        if step >= self.next_step:
            self._call_safely(self._after_step, step)

    def saved(self, save: Save) -> None:
        """Starts taking checksums of the steps that follow `save`, for a later resume to match.

        If training does not go on after this save, it sends the finished checksums and stops.
        """
        if save.blocking:
            self._call_safely(self._publish)
            self._stop_watching()
        elif self._records <= FREE_RECORDS + (save.step - self._first_step) // STEPS_PER_RECORD:
            self._call_safely(self._begin, checkpoint_uuid(self._session.token, save), save.step)

    def saw_batch(self, batch: Any) -> None:
        """Counts a batch, and takes its checksum if the current step is being recorded."""
        if threading.get_ident() != self._thread:
            self._fed_by_thread = True
            return
        if self._in_set_up:  # a loop of the script's own begins with its first batch
            self._in_set_up = False
            self._hooks.forget_inputs()
        self._counts.add(self._session.rank.step)
        if self._batches is not None and len(self._batches) < MAX_BATCHES_READ:
            self._call_safely(self._read_batch, self._batches, batch)

    @staticmethod
    def _read_batch(batches: list[Digest], batch: Any) -> None:
        batches.append(Digest(digests.content(batch)))

    def _call_safely(self, action: Callable[..., None], *arguments: Any) -> None:
        """Calls `action` while the check is on, and turns the check off if that raises."""
        # The check reads the script's objects, and must not end the job if one of them raises.
        try:
            if self._enabled:
                action(*arguments)
        except Exception:
            log.exception("repeated steps are no longer checked on this rank; training goes on")
            self._enabled = False
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._hooks.remove()
        self.next_step, self._batches = sys.maxsize, None

    def _begin(self, uuid: str, step: int) -> None:
        series = StepSeries(uuid, rates=self._rates([]))
        self._recordings.append(_Recording(series, step, _generators()))
        self._schedule_next_record(step)

    def _after_step(self, count: int) -> None:
        if self._batches is not None:
            self._record(self._recordings[-1], count - 1, self._batches)
        self._publish()
        self._schedule_next_record(count)

    def _schedule_next_record(self, count: int) -> None:
        """Plans when to take the next checksums, given that `count` steps are complete.

        It sets `next_step`. If the very next step is to be recorded, it installs the PyTorch hooks
        that capture the model's input.
        """
        self._stop_watching()
        due = self._recordings[-1].next_count(count)
        if due == count + 1:
            self._batches = []
            self._watch_step()
        waiting = any(recording.waiting for recording in self._recordings)
        self.next_step = count + 1 if waiting else max(due - 1, count + 1)

    def _watch_step(self) -> None:
        self._hooks.install(optimizers=not isinstance(self._state, Adapter))

    def _record(self, recording: _Recording, step: int, batches: list[Digest]) -> None:
        """Adds to `recording` what `step` must reproduce if it is trained again after a resume.

        That is its learning rates, and checksums of its batches, its model input and the random
        generators. `batches` holds the checksums of the batches that the step has fetched.
        """
        self._records += 1
        inputs, used_rates = self._hooks.remove()
        parts: dict[str, list[Digest]] = {}
        drawn = 0 if self._fed_by_thread else self._counts.steady(step)
        if drawn and not any(batch.empty for batch in batches):
            parts[_digest_key(messages.BATCH, drawn, *{batch.device for batch in batches})] = (
                batches
            )
        # What an earlier step computed on a GPU, such as a recurrent state, may be an input now.
        rounded = step > recording.start and any(
            t.is_cuda and t.is_floating_point() for t in inputs
        )
        if not rounded and not (given := Digest(inputs)).empty:
            parts[_digest_key(messages.MODEL_INPUT, given.device)] = [given]
        # A generator that the script seldom draws from may be unseeded, or serve only a validation
        # that runs by the clock. One that another thread draws from is in no fixed state.
        before, now = recording.generators, {} if self._fed_by_thread else _generators()
        recording.generators = {
            name: state for name, state in now.items() if before.get(name, state) != state
        }
        record = StepRecord(step, recording.generators, self._rates(used_rates))
        recording.waiting.append((record, parts))
        if recording is self._resumed and findings.noted.edits:
            edits = zlib.crc32(repr(findings.noted.edits).encode())
            recording.series = dataclasses.replace(recording.series, edits=edits)

    def _rates(self, used: Iterable[float]) -> tuple[float, ...]:
        """Returns the current learning rates, to store with a step's checksums.

        An adapter knows its optimizers. For a script's own state object, the result is `used`: the
        rates that the optimizer hooks saw during the step.
        """
        state = self._state
        rates = learning_rates(state.optimizers()) if isinstance(state, Adapter) else list(used)
        return tuple(rates[: messages.MAX_RATES]) if all(map(math.isfinite, rates)) else ()

    def _publish(self) -> None:
        """Sends the sidecar the checksums of all recorded steps that no longer wait for the GPU."""
        recordings = list(self._recordings)
        if self._resumed and all(each is not self._resumed for each in recordings):
            recordings.insert(0, self._resumed)  # the sidecar may not have compared it yet
        for recording in recordings:
            recording.collect()
        self._session.publish_series(tuple(r.series for r in recordings if r.series.steps))


def _generators() -> dict[str, int]:
    """Returns a checksum of each global random number generator's state, by name.

    The name of CUDA's generator includes the GPU's model, so that it is compared only on equal
    GPUs.
    """
    found = {}
    for name, state in digests.generators().items():
        # How far a draw moves CUDA's generator depends on the model of the GPU.
        device = sys.modules["torch"].cuda.get_device_name() if name == "cuda" else ""
        found[_digest_key(f"{name} {messages.GENERATOR}", device)] = state
    return found


def _digest_key(item: str, *conditions: object) -> str:
    """Returns the name under which a checksum is stored, such as `batch/2/NVIDIA H100`.

    `item` says what was checksummed, and `conditions` are facts such as the GPU's model. Only
    checksums with equal names are compared.
    """
    words = sorted(str(each) for each in conditions if each)
    return "/".join([item, *words])[: messages.MAX_NAME_LENGTH]
