"""Works out how many batches a script has prefetched from a Loader and not yet trained on.

A prefetcher in the training thread fetches its extra batches once, at its start. Their number, its
*depth*, is therefore how many more batches the first step fetches than the second.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from laststep.torch._introspection import script

T = TypeVar("T")
MAX_DEPTH = 64
_MAX_DRAWS = 1024


@dataclass(frozen=True)
class Draw:
    """A record of one request for a batch, from which the script's prefetch depth is worked out."""

    step: int
    place: Any
    """The call stack from which the script asked for the batch."""
    wrapped: bool
    """Whether a generator drew the batch, and so could hold it back."""
    autograd_count: int
    """A count that grows with every operation that autograd records."""


def prefetch_depth(first: list[Draw], second: list[Draw]) -> int:
    """Returns how many batches a script prefetches, given the batch requests of two steps.

    That is how many more requests the `first` step made than the `second`. Since a step may also
    just skip a batch, the extra requests count only if they look like a prefetcher's: the first
    came from other code, or a generator made them with no computation in between.
    """
    extra = len(first) - len(second)
    if extra <= 0 or not second:
        return 0
    has_priming_call = first[0].place not in {each.place for each in second}
    held_back = first[0].wrapped and first[0].autograd_count == first[extra].autograd_count
    return extra if has_priming_call or held_back else 0


@dataclass
class PrefetchTracker(Generic[T]):
    """Learns how many batches the script prefetches, so that a checkpoint does not skip them.

    It keeps the Loader's position after each recent batch, and so can go back to the last batch
    that was trained on.
    """

    depth: int | None = None
    """How many batches are drawn and not yet used at the end of a step, once that is known."""
    per_step: int = 1
    """How many batches one step uses."""
    _positions: deque[T] = field(default_factory=lambda: deque(maxlen=MAX_DEPTH + 1))
    _count: int = 0
    """How many batches the training thread has drawn."""
    _step: int | None = None
    _count_at_step: int = 0
    """How many batches had been drawn when the step in `_step` began."""
    _count_at_pass: int = 0
    """How many batches had been drawn when the current `iter(loader)` began."""
    _end: tuple[T, int] | None = None
    """The next epoch's start and the step count, if the epoch has ended since the last batch."""
    _draws: list[Draw] | None = field(default_factory=list)
    """The batch requests from which the prefetch depth is being learned, or `None` afterwards."""
    _first_batches: list[Any] = field(default_factory=list)
    _guess: int = 0
    """The number of prefetched batches as estimated after one step, used until `depth` is known."""
    contradicted: bool = False
    """Whether this attempt prefetches another number of batches than the attempt that saved."""

    def begin_pass(self, start: T) -> None:
        """Notes that training now reads from a new `iter(loader)`, from position `start` on."""
        if not self._count:
            self._positions.clear()
            self._positions.append(start)
        elif self.depth is None and not self._guess:
            self._draws = []  # the first two steps did not lie in one epoch; the next two may
        elif self._draws:
            self._stop_learning()
        self._count_at_pass, self._end = self._count, None

    def drew(self, position: T, step: int, batch: Any) -> None:
        """Records that the training thread has received `batch` from the Loader.

        `position` is the Loader's position after that batch, and `step` is the job's step count.
        """
        self._move_to(step)
        self._positions.append(position)
        self._count, self._end = self._count + 1, None
        if self._draws is not None:
            frames = script.stack()
            place = tuple((each.f_code, each.f_lasti) for each in frames)
            wrapped = bool(frames) and script.is_generator(frames[0])
            self._draws.append(Draw(step, place, wrapped, _autograd_count()))
            if step == self._draws[0].step and self._count == len(self._draws) <= MAX_DEPTH:
                self._first_batches.append(batch)
            if len(self._draws) > _MAX_DRAWS:
                self._stop_learning()

    def ended(self, position: T, step: int) -> None:
        """Records that the training thread has reached the end of the Loader's epoch.

        `position` is the start of the next epoch, and `step` is the job's step count.
        """
        self._move_to(step)
        self._end = self._end or (position, step)
        if self._draws and step != self._draws[0].step:
            self._stop_learning()

    def _move_to(self, step: int) -> None:
        """Records how many batches had been fetched when training step `step` began.

        It is called at each request for a batch, and also learns the prefetch depth when it can.
        """
        self._learn(step)
        if step != self._step and self._end is None:
            self._step, self._count_at_step = step, self._count

    def _learn(self, step: int) -> None:
        """Works out how many batches the script prefetches, once two steps have ended."""
        if self._draws and step >= self._draws[0].step + 2:
            first = [each for each in self._draws if each.step == self._draws[0].step]
            second = [each for each in self._draws if each.step == self._draws[0].step + 1]
            depth = min(prefetch_depth(first, second), MAX_DEPTH)
            self.contradicted = self.depth not in (None, depth)
            self.depth, self.per_step = depth, max(len(second), 1)
            self._stop_learning()

    def _stop_learning(self) -> None:
        self._draws, self._first_batches = None, []

    def first_step_ends(self) -> None:
        """Estimates the prefetch depth after one step, in case a save comes before it is measured.

        The last batch counts as prefetched if autograd has recorded nothing since it was fetched.
        Otherwise, the prefetched batches are those after the last one that a script's variable
        holds.
        """
        batches, self._first_batches = self._first_batches, []
        if self.depth is not None or not self._draws or not 1 < len(batches) == self._count:
            return
        frames = [each for each in script.stack() if not script.is_generator(each)]
        held = {
            id(one) for each in frames for one in _tensors(list(script.variables(each).values()))
        }
        seen = [any(id(one) in held for one in _tensors(batch)) for batch in batches]
        first, last = self._draws[0], self._draws[-1]
        if (
            first.autograd_count < last.autograd_count == _autograd_count()
        ):  # nothing was computed from the last batch
            self._guess = 1
        elif any(seen) and not seen[-1] and first.autograd_count == self._draws[1].autograd_count:
            self._guess = seen[::-1].index(True)
        self.per_step = len(batches) - self._guess

    def ahead(self, step: int) -> int:
        """Returns how many batches the script holds, fetched but unused, at the end of a step.

        `step` is the job's step count. Until two steps have ended, the result is the number from
        the checkpoint or an estimate.
        """
        self._learn(step)
        return self._guess if self.depth is None else self.depth

    def position(self, step: int) -> tuple[T, T | None]:
        """Returns the Loader's position after the last batch that was trained on, in a pair.

        The second value is the start of the next epoch if this epoch has ended and no prefetched
        batch is left, and otherwise `None`. `step` is the job's step count.
        """
        depth = self.ahead(step)
        if self._end is None:
            return self._back(depth), None
        after, end_step = self._end
        # The prefetcher hands out what it still holds, and draws no more.
        used = max(self._count_at_step - depth, self._count_at_pass)
        left = self._count - used - self.per_step * (step - end_step) if depth else 0
        return self._back(max(left, 0)), after if left <= 0 else None

    def _back(self, batches: int) -> T:
        """Returns the Loader's position as it was `batches` batches ago."""
        return self._positions[max(len(self._positions) - 1 - batches, 0)]


def _autograd_count() -> int:
    """Returns a count that grows with every operation that autograd records in this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def _tensors(value: Any, depth: int = 4) -> Iterator[Any]:
    """Yields the tensors in small nested dicts and sequences."""
    if issubclass(type(value), torch.Tensor):
        yield value
    elif depth and issubclass(type(value), dict | list | tuple) and len(value) <= MAX_DEPTH:
        for each in list(value.values() if isinstance(value, Mapping) else value):
            yield from _tensors(each, depth - 1)
