"""Defines done files, in which ranks record that they have finished a save.

With them the next attempt can commit a save that all ranks wrote, even if no sidecar learned of it.
They lie in a done folder beside the checkpoint's, so a script never sees them. A file's name says
which ranks it is for and how their save went, so one listing shows the state of a save of any size.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from laststep_common.protocol import codec
from laststep_common.protocol.messages import SaveResult

log = logging.getLogger("laststep")

PREFIX = "laststep.done."
SUPERSEDED = "superseded"
"""The name of the file that marks a save as given up for a newer one, and perhaps deleted."""

Status = Literal["writing", "failed", "not-finite", "done"]
WHOLE: tuple[Status, ...] = ("not-finite", "done")
"""The statuses of a save whose files have all been written."""
_NAME = re.compile(r"(\d{5,9})-(\d{5,9})-of-(\d{5,9})\.(failed|not-finite|done)")


def folder(checkpoint_name: str) -> str:
    """Returns the name of the folder that holds a checkpoint's done files."""
    return PREFIX + checkpoint_name


def file_name(ranks: range, world_size: int, status: Status) -> str:
    """Returns the name of the done file which says that these ranks' save has that status."""
    return f"{ranks[0]:05d}-{ranks[-1]:05d}-of-{world_size:05d}.{status}"


def entry(
    checkpoint_name: str, origin: str, result: SaveResult, ranks: range, world_size: int
) -> tuple[str, bytes]:
    """Returns the path and the content of the done file that records `result` for `ranks`.

    The path is relative to `checkpoint.path`. `origin` is opaque text from the coordinator, which a
    later attempt needs in order to commit the save.
    """
    status: Status = "failed" if result.error else "not-finite" if result.not_finite else "done"
    path = f"{folder(checkpoint_name)}/{file_name(ranks, world_size, status)}"
    return path, codec.encode({"origin": origin, "result": result})


def finished(names: Iterable[str]) -> list[str]:
    """Returns the names of the done files whose ranks have finished or failed, in rank order."""
    matches = filter(None, map(_NAME.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def whole_ranks(names: Iterable[str]) -> list[range]:
    """Returns the ranks of each done file whose ranks have written all of their files."""
    matches = filter(None, map(_NAME.fullmatch, names))
    return [range(int(match[1]), int(match[2]) + 1) for match in matches if match[4] in WHOLE]


def world_size_of(name: str) -> int:
    """Returns the world size that the name of a done file states."""
    return int(name.partition("-of-")[2].partition(".")[0])


def status_of(names: Iterable[str], ranks: range | None = None) -> Status:
    """Returns how far a save has got, judging by the `names` of its done files.

    `ranks` are the ranks whose files are expected, and by default all. The status is `writing`
    until each of them is covered by exactly one finished file.
    """
    files = finished(names)
    if len(sizes := set(map(world_size_of, files))) != 1:
        return "writing"
    ranks = range(*sizes) if ranks is None else ranks
    expected = ranks.start
    for name in files:
        first, last, _ = name.split("-", 2)
        if int(first) != expected:
            return "writing"
        expected = int(last) + 1
    if expected != ranks.stop:
        return "writing"
    found = {name.partition(".")[2] for name in files}
    return "failed" if "failed" in found else "not-finite" if "not-finite" in found else "done"


class DoneFile:
    """The file by which one rank records that it has finished writing its part of a save.

    A failure to write it does not fail the save. It is created before the save begins, and renamed
    at the end. Whoever deletes a save deletes the done files first, so that rename fails, and a
    partly deleted save never looks complete.
    """

    def __init__(self, directory: Path, rank: int, world_size: int, origin: str) -> None:
        self._root, self._name = directory.parent, directory.name
        self._ranks = range(rank, rank + 1)
        self._world_size, self._origin = world_size, origin
        name = file_name(self._ranks, self._world_size, "writing")
        self.path = self._root / folder(self._name) / name

    def begin(self) -> None:
        """Creates the done file, empty and with the status `writing` in its name."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        except OSError as error:
            log.debug("cannot create %s: %s", self.path, error)  # `finish` warns

    def finish(self, result: SaveResult) -> None:
        """Records a save's result in the done file. Call it after flushing the save's files."""
        name, data = entry(self._name, self._origin, result, self._ranks, self._world_size)
        try:
            if not result.error:  # on a full disk the rename alone may still work
                with self.path.open("r+b") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
            self.path = self.path.rename(self._root / name)
            flush_folder(self.path.parent)
        except OSError as error:
            if not result.error:
                step = result.save.step
                log.warning(
                    "cannot write the done file of step %d (%s), so that save is lost if this "
                    "attempt ends before its commit. Check the checkpoint storage.",
                    *(step, error),
                )


def flush_folder(path: Path) -> None:
    """Makes the creation, renaming and deletion of a folder's files durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
