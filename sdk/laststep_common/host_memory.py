"""Finds how much more memory this container can take before the kernel kills a process in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
PIECE_BYTES = 64 << 20
"""How much memory `take` allocates between two checks. A smaller need is not checked at all."""


@dataclass(frozen=True)
class Budget:
    """The memory limit of the node or of one cgroup, and how much of it is free, in bytes.

    The page cache counts as free.
    """

    limit: int
    free: int


def take(
    start: int, end: int, headroom_share: float, allocate: Callable[[int, int], object]
) -> bool:
    """Allocates a buffer's bytes from offset `start` to `end`, and returns whether they all fit.

    It calls `allocate(offset, length)` piece by piece, and checks the free memory before each
    piece, since the pod's other ranks allocate at the same time. `headroom_share` is the fraction
    of every memory limit that must stay free.
    """
    for offset in range(start, end, PIECE_BYTES):
        if end - start > PIECE_BYTES and not has_room(end - offset, headroom_share):
            return False
        allocate(offset, min(PIECE_BYTES, end - offset))
    return True


def has_room(size: int, headroom_share: float) -> bool:
    """Returns whether `size` more bytes leave `headroom_share` of every memory limit free."""
    return all(each.free - size >= headroom_share * each.limit for each in budgets())


def budgets() -> Iterator[Budget]:
    """Yields the memory limits of the node and of this process's cgroups, of either version."""
    with contextlib.suppress(OSError, KeyError, ValueError):
        node = _numbers(PROC / "meminfo")
        yield Budget(node["MemTotal:"] << 10, node["MemAvailable:"] << 10)
    for folder in _cgroups("", CGROUPS):
        yield from _budget(folder, "memory.max", "memory.current", "")
    for folder in _cgroups("memory", CGROUPS / "memory"):
        yield from _budget(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _cgroups(controller: str, mount: Path) -> list[Path]:
    """Returns the folders of this process's cgroup and of its ancestors, under `mount`.

    `controller` is `memory` for cgroup v1, and empty for v2. `mount` is where that hierarchy is
    mounted, which is the container's own cgroup unless the container is privileged.
    """
    with contextlib.suppress(OSError, ValueError):
        for line in (PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = PurePosixPath(path).relative_to("/")
                return [mount / each for each in (own, *own.parents)]
    return [mount]


def _budget(folder: Path, limit_file: str, usage_file: str, prefix: str) -> Iterator[Budget]:
    """Yields the memory limit and the free memory of the cgroup in `folder`, if it has a limit.

    The two file names, and the `prefix` of the keys in `memory.stat`, differ between cgroup v1 and
    v2.
    """
    with contextlib.suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
        limit, used = (int((folder / name).read_text()) for name in (limit_file, usage_file))
        counters = _numbers(folder / "memory.stat")
        # Files in a tmpfs, such as the memory tier's, are on neither list.
        cache = sum(counters.get(f"{prefix}{name}_file", 0) for name in ("active", "inactive"))
        yield Budget(limit, limit - used + cache)


def _numbers(path: Path) -> dict[str, int]:
    lines = map(str.split, path.read_text().splitlines())
    return {name: int(value) for name, value, *_ in lines}
