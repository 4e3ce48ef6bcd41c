"""What a state's `save` and `load` are given."""

from __future__ import annotations

import operator
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from laststep.errors import UsageError
from laststep_common.formats.files import checksum_text, stays_inside
from laststep_common.protocol.messages import File


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint, to be written or read. All ranks share its directory."""

    directory: Path
    url: str
    step: int
    reason: str
    blocking: bool = False
    """Training will not go on until it is written, so a background save gains nothing."""
    uuid: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    rank: int = 0
    """The rank that is saving or loading."""
    world_size: int = 1
    """The number of ranks that write, or wrote, this checkpoint."""
    declared: list[File] = field(default_factory=list, repr=False, compare=False)
    not_finite: list[str] = field(default_factory=list, repr=False, compare=False)
    superseded: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)
    """Set when a notice's save waits for this one, which may then give up by failing."""

    def mark_not_finite(self, what: str) -> None:
        """Say that `what`, a part of the state that is being saved, holds NaN or infinity.

        The last checkpoint without such a mark is then kept, and the job does not succeed with a
        marked one. Any thread may call this until the save is done.
        """
        self.not_finite.append(str(what))

    def declare(self, path: Path, size: int, crc32: int, *, private: bool = False) -> None:
        """Vouch for a file that this rank has written and flushed, to spare it a second read.

        No other worker fetches a `private` one from object storage, unless the spec has changed.
        """
        name = Path(path).relative_to(self.directory).as_posix()
        if not stays_inside(name):
            raise UsageError(f"{path!r} is not a plain path inside the checkpoint")
        checksum = checksum_text(operator.index(crc32))
        reader = self.rank if private else None
        self.declared.append(File(name, operator.index(size), checksum, reader))


class State(Protocol):
    """Anything that can be checkpointed. Both methods are called on every rank."""

    def save(self, checkpoint: Checkpoint, /) -> Any:
        """Write into `checkpoint.directory`. May return an object with `done()` and `result()`."""

    def load(self, checkpoint: Checkpoint, /) -> Any:
        """Restore what `save` wrote."""
