"""Makes `for epoch in range(n)` around a saved loader go on with the epoch that was interrupted.

Python cannot reach the iterator of a running `for` statement. So when the script is about to run
the loop's first line, a global of the name `range` stands in for the built-in, for that one call.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from laststep._resume_check import findings
from laststep._runtime import current_job
from laststep.torch._introspection import script
from laststep.torch._introspection.epoch_loops import RangeHeader, range_header

Record = Mapping[str, Any]
"""What one loader has saved about the loop. `EpochRange.describe` makes it."""
_MISSING = object()


def remaining(values: range, records: Sequence[Record]) -> range:
    """Returns the part of the script's range of epochs that a resume has yet to run.

    A range that the script has already adjusted to the checkpoint is returned as it is.
    """
    if not records:
        return values
    start, stop, step = records[0]["range"]
    done = (records[0]["epoch"] - start) // step
    if not any(each["inside"] for each in records) and any(each["past"] for each in records):
        done += 1
    is_adjusted = (values.start, values.step) != (start, step) or values.stop == stop - done * step
    return values if is_adjusted else values[done:]


def _repeats_a_loop(records: Sequence[Record]) -> bool:
    """Returns whether the interrupted epoch had already finished another training loop."""
    return any(each["inside"] for each in records) and any(each["repeats"] for each in records)


def follow(record: Record | None) -> EpochRange | None:
    """Returns the loop over a range that the script is about to start, if that is what it does.

    Each saved loader calls this with its `record` from the checkpoint, and all get the same loop.
    """
    frame = script.stack()[0]
    if current_job.counts_its_own_steps() or (header := range_header(frame)) is None:
        return None
    loop = frame.f_globals.get(header.function)
    if not isinstance(loop, EpochRange):
        loop = EpochRange(header, frame.f_globals)
    loop.records += [record] if record else []
    return loop


class EpochRange:
    """Stands in for `range` in the script's loop over epochs, and knows which epoch is running."""

    def __init__(self, header: RangeHeader, names: dict[str, Any]) -> None:
        self.header, self._names = header, names
        self._hidden = names.get(header.function, _MISSING)
        self.records: list[Record] = []
        self._values = range(0)
        """The range that the script has asked for."""
        self.epoch: int | None = None
        """The loop's variable, once the loop has begun."""
        names[header.function] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """Returns the epochs left of `range(*arguments)`, and removes itself from the globals."""
        name = self.header.function
        function = getattr(builtins, name) if self._hidden is _MISSING else self._hidden
        line = sys._getframe(1).f_lineno
        if not self.header.loop.lineno <= line <= (self.header.loop.end_lineno or 0):
            return function(*arguments, **options)  # a function that works out an argument
        if self._hidden is _MISSING:
            del self._names[name]
        else:
            self._names[name] = self._hidden
        self._values = range(*arguments)
        rest = remaining(self._values, self.records)
        if self.header.is_fixed and _repeats_a_loop(self.records):
            findings.note_difference(
                "Loader",
                current_job.step() or 0,
                "the epoch has several training loops, and the resume repeats those before the "
                "interrupted one. Keep in the State which loop is running, and skip the others",
            )
        return _Epochs(self, function(rest.start, rest.stop, rest.step, **options))

    def describe(self, inside: bool, past: bool, repeats: bool) -> Record:
        """Returns one loader's record of the loop.

        The flags say whether the script is `inside` its loop over that loader or `past` it, and
        whether a resume `repeats` a training loop that has ended in this epoch.
        """
        values = [self._values.start, self._values.stop, self._values.step]
        flags = {"inside": inside, "past": past, "repeats": repeats}
        return {"range": values, "epoch": self.epoch, **flags}


class _Epochs:
    """An iterable that tells `loop` each epoch that it yields, with a length for progress bars."""

    def __init__(self, loop: EpochRange, values: Any) -> None:
        self._loop, self._values = loop, values

    def __len__(self) -> int:
        return len(self._values)

    def __iter__(self) -> Iterator[int]:
        for epoch in self._values:
            self._loop.epoch = epoch
            yield epoch
