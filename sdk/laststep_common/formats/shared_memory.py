"""Lays out the memory tier, which is a folder in RAM that a pod's containers share.

Ranks write a save into `<name>/`, as they would in any checkpoint directory. The names that begin
with `laststep.` hold what the ranks, the launcher and the sidecar tell each other.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from laststep_common import host_memory, memory_budget
from laststep_common.memory_budget import Usage
from laststep_common.protocol.messages import MEMORY_FOLDER

FOLDER_VARIABLE = "LASTSTEP_MEMORY"
"""The environment variable that names the memory tier's folder. An empty value turns it off."""
SHARED_MEMORY = Path("/dev/shm")
PLACE_PREFIX = "laststep.place."
"""The prefix of the symbolic link, one for each save, that says where the pod's ranks write it.

Its target is the word `memory`, or another word that says why they write to the usual directory.
"""
RESUME_FILE = "laststep.resume"
"""The file in which the sidecar says that the tier holds the checkpoint to resume."""
POOL = "laststep.pool"
"""The folder of the files that ranks reuse, by local rank. A file with only one link is free."""
NO_ROOM = "the trainer container's memory limit leaves no room for the checkpoint"

_NEEDS, _ESTIMATES = "laststep.needs", "laststep.estimates"
_WRITING, _FAILED = "laststep.writing", "laststep.failed"
_PEAK, _TRAINED = "laststep.peak", "laststep.trained"


def folder() -> Path | None:
    """Returns the memory tier's folder, or `None` if the tier is turned off."""
    name = os.environ.get(FOLDER_VARIABLE, MEMORY_FOLDER)
    return Path(name) if name else None


def clear(place: Path | None) -> None:
    """Deletes the memory tier's folder, `place`, with all that it holds."""
    if place is not None:
        shutil.rmtree(place, ignore_errors=True)


def resume_note(token: str, name: str) -> bytes:
    """Returns the content of `RESUME_FILE` that has an attempt load the checkpoint `name`."""
    return f"{token} {name}".encode()


# What the ranks need.


def announce(memory: Path, size: int) -> None:
    """Says how many bytes this rank's next save needs, with free pool files not deducted."""
    _publish(memory / _NEEDS / _local_rank(), str(size))


def announced(memory: Path) -> dict[str, int]:
    """Returns the size that each of the pod's ranks has announced, by local rank."""
    return {rank: int(size) for rank, size in _published(memory / _NEEDS).items()}


def estimate(memory: Path, size: int) -> None:
    """Says how many bytes the whole pod's next save needs, if its state announces nothing.

    Every rank calls it, and the largest estimate counts.
    """
    _publish(memory / _ESTIMATES / _local_rank(), str(size))


def need(memory: Path, ranks: int = 0, saves: int = 1) -> int | None:
    """Returns by how many bytes the pod's next `saves` saves would grow the tier.

    The result is `None` unless at least `ranks` ranks have announced or estimated a size.
    """
    sizes, estimates = announced(memory), _published(memory / _ESTIMATES)
    if len(sizes.keys() | estimates.keys()) < ranks:
        return None
    own = sum(max(saves * size - _free(memory / POOL / rank), 0) for rank, size in sizes.items())
    return own + saves * max(map(int, estimates.values()), default=0)


def _free(pool: Path) -> int:
    return sum(file.st_size for file in _files(pool) if file.st_nlink == 1)


def begin_write(memory: Path, name: str) -> None:
    """Keeps the room for the save `name` from being given to the sidecar, until `end_write`."""
    _publish(memory / _WRITING / _local_rank(), name)


def end_write(memory: Path) -> None:
    """Says that this rank is no longer writing a save to the tier."""
    with contextlib.suppress(OSError):
        (memory / _WRITING / _local_rank()).unlink()


def unwritten(memory: Path) -> int:
    """Returns by how many bytes the saves that ranks are writing may yet grow the tier."""
    # A pool file that has been linked into the save is no longer free, and is counted there.
    names = set(_published(memory / _WRITING).values())
    return sum(max((need(memory) or 0) - size_of(memory / name), 0) for name in names)


def record_failure(memory: Path, token: str, ordinal: int) -> None:
    """Tells the pod's other ranks that this rank's part of a save has failed in the tier."""
    _publish(memory / _FAILED / _local_rank(), f"{ordinal} {token}")


def last_failed(memory: Path, token: str) -> int | None:
    """Returns the ordinal of the attempt's last save that has failed in this tier, if any has."""
    failures = (value.partition(" ") for value in _published(memory / _FAILED).values())
    return max((int(ordinal) for ordinal, _, of in failures if of == token), default=None)


def forget_ranks(memory: Path) -> None:
    """Deletes what ranks have announced. Call it when they have all exited."""
    for name in (_NEEDS, _ESTIMATES, _WRITING, _FAILED):
        shutil.rmtree(memory / name, ignore_errors=True)


# What the pod has room for.


def has_room(memory: Path, size: int, training: bool = True) -> bool:
    """Returns whether the tier may grow by `size` bytes.

    `training` says whether the ranks have trained a step. Until then, more memory stays free.
    """
    usage = measure(memory)
    return usage is not None and (
        size <= 0 or usage.held + size <= memory_budget.budget(usage, training)
    )


def measure(memory: Path) -> Usage | None:
    """Returns the pod's present use of memory, or `None` if that or the tier cannot be read."""
    try:
        before = _held(memory)
        limits = tuple(host_memory.budgets())
        # If the tier has changed meanwhile, the difference must not pass for the script's peak.
        held = max(before, _held(memory))
        space = os.statvfs(memory)
    except OSError:
        return None
    # Half of /dev/shm is left to DataLoader workers and to NCCL.
    spared = space.f_blocks // 2 if memory.is_relative_to(SHARED_MEMORY) else 0
    available = (space.f_bavail - spared) * space.f_frsize
    return Usage(limits, held, available, int(_read(memory / _PEAK) or 0)) if limits else None


def record_peak(memory: Path, peak: int) -> None:
    """Publishes the launcher's `Usage.peak`, so that all of the pod's processes reckon with it."""
    _publish(memory / _PEAK, str(peak))


def mark_trained(memory: Path) -> None:
    """Records that one of the pod's ranks has trained a step."""
    with contextlib.suppress(OSError):
        (memory / _TRAINED).touch()


def has_trained(memory: Path) -> bool:
    """Returns whether one of the pod's ranks has trained a step, in any attempt."""
    return (memory / _TRAINED).exists()


def size_of(directory: Path) -> int:
    """Returns the size of the files under `directory`, counting each once despite hard links."""
    return sum({file.st_ino: file.st_size for file in _files(directory)}.values())


def _held(memory: Path) -> int:
    if os.path.ismount(memory):  # as in a pod
        space = os.statvfs(memory)
        return (space.f_blocks - space.f_bfree) * space.f_frsize
    return size_of(memory)


def _files(directory: Path) -> Iterator[os.stat_result]:
    """Yields the status of each file under `directory`, but for those that vanish meanwhile."""
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(OSError):
                yield os.lstat(Path(parent, name))


def _local_rank() -> str:
    return os.environ.get("LOCAL_RANK", "0")


def _publish(path: Path, text: str) -> None:
    """Replaces a small value atomically. It is a link's target, so a full tmpfs can hold it."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    with contextlib.suppress(OSError):
        if path.name != _PEAK:  # the launcher must not bring back a tier that has been cleared
            path.parent.mkdir(exist_ok=True)
        draft.symlink_to(text)
        draft.replace(path)


def _read(path: Path) -> str | None:
    try:
        return str(path.readlink())
    except OSError:
        return None


def _published(directory: Path) -> dict[str, str]:
    """Returns the values that ranks have published in `directory`, by local rank."""
    try:
        values = {path.name: _read(path) for path in directory.iterdir() if path.name.isdecimal()}
    except OSError:
        return {}
    return {rank: value for rank, value in values.items() if value}
