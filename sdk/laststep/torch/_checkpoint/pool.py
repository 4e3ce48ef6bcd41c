"""Keeps a rank's *pool*: the files in the memory tier that its saves fill and use again.

A save copies its tensors into mapped pool files, and hard-links those into the checkpoint's folder.
A file is free again once the sidecar has deleted all other links to it. A *generation* is the files
of one save. The pool has at least two, since the last save stays in memory for a restart. It grows
while more saves are held, so that a save finds a free generation and only has to copy.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import math
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

import torch

from laststep.torch._checkpoint.buffers import file_buffer
from laststep.torch._checkpoint.file_plan import TensorFile, match, plan_for_pool, with_slack
from laststep.torch._checkpoint.tensors import Piece
from laststep_common import host_memory
from laststep_common.formats import shared_memory
from laststep_common.formats.tensor_files import padded, stretch_header

_SUFFIX = ".tensors"
_LOCK = "lock"
_TRIM_SECONDS = 1.0
_IDLE_SECONDS = 120.0
"""How long a file that has held a save is kept, although the next save does not need it."""
_SHARDS_LEFT_FREE = 2
"""The pool grows ahead of need only if that leaves room for this many shards of a peer."""
_UNCHECKED_BYTES = 1 << 20
"""A save takes this much without asking, since its `state.json` may be as large."""

_pools: dict[tuple[Path, int], Pool] = {}
"""The pools by their folder and process, since a script may build a State for each save."""


class PoolFile:
    """A mapped file of the pool. It never changes its number of pages, since they may be pinned."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("r+b") as file:
            self.capacity = padded(os.fstat(file.fileno()).st_size)
            self.buffer = file_buffer(file.fileno(), self.capacity)
        self.taken = False
        """Whether a save of this process is filling the file."""
        self.held_at = -math.inf
        """When a save last finished with the file."""
        self.is_ready = False
        """Whether the file's pages are mapped, as huge pages if possible."""

    @property
    def is_free(self) -> bool:
        """Whether neither a save nor a checkpoint uses the file."""
        return not self.taken and _links(self.path) == 1

    def lay_out(self, file: TensorFile) -> int:
        """Gives this file the size and header of `file`, and returns where its tensors start."""
        start = self.capacity - padded(file.data_bytes)
        os.truncate(self.path, start + file.data_bytes)  # only within the last page
        self.buffer.view[:start] = stretch_header(file.head, start)
        return start


class Pool:
    """Allocates, hands out and frees one rank's files in the memory tier whose root is `memory`.

    A thread gets files ready ahead of the saves, and frees those that are not needed. Creating the
    pool takes over the files of the rank's previous process, and raises `OSError` if that still
    runs.
    """

    def __init__(self, memory: Path, folder: Path) -> None:
        self._memory, self._folder = memory, folder
        folder.mkdir(parents=True, exist_ok=True)
        self._owner = (folder / _LOCK).open("wb")
        self._files: list[PoolFile] = []
        try:
            # Unlike `flock`, this lock is not inherited by DataLoader workers, which may linger.
            fcntl.lockf(self._owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in folder.glob(f"*{_SUFFIX}"):
                if path.stat().st_size:
                    self._files.append(PoolFile(path))
                else:
                    path.unlink()
        except OSError:
            self._owner.close()
            raise
        self._lock = threading.Lock()
        self._generation: list[int] | None = None
        """The size of each file that the next save is expected to need, if that is known."""
        self._is_lacking = False
        self._device: torch.device | None = None
        self._requests: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="laststep-pool", daemon=True).start()

    @classmethod
    def of(cls, memory: Path) -> Pool | None:
        """Returns this rank's pool in the memory tier, or `None` if it cannot have one."""
        folder = memory / shared_memory.POOL / os.environ.get("LOCAL_RANK", "0")
        key = (folder, os.getpid())
        if key not in _pools or not (folder / _LOCK).exists():
            try:
                _pools[key] = cls(memory, folder)
            except OSError:
                return None
        return _pools[key]

    def prepare(
        self,
        files: Sequence[TensorFile],
        device: torch.device | None,
        training: bool,
        fall_back: Callable[[], None],
    ) -> Future[bool]:
        """Starts to allocate two generations of `files`, and returns a future for whether they fit.

        `device` is the CUDA device to pin them for. `training` says whether the script has made its
        first step, and so holds the memory that it needs. If it has and they do not fit, the spare
        files are freed and `fall_back` is called.
        """
        with self._lock:
            self._generation, self._device = [file.size for file in files], device
        fitted: Future[bool] = Future()
        self._requests.put(lambda: fitted.set_result(self._fill(training, fall_back)))
        return fitted

    def take(
        self, share: Sequence[Piece], device: torch.device | None, is_usual: bool
    ) -> list[tuple[TensorFile, PoolFile]]:
        """Divides `share` into files, and returns each with a pool file that is now taken.

        It allocates those that the pool lacks, and raises `OSError` if there is no room for them.
        `is_usual` says whether later saves are likely to need the same files.
        """
        with self._lock:
            free = [each for each in self._files if each.is_free]
            plan = plan_for_pool(share, [each.capacity for each in free])
            found = {n: free[index] for n, (_, index) in enumerate(plan) if index is not None}
            for each in found.values():
                each.taken = True
            sizes = [file.size for file, _ in plan]
            self._device = device
            if is_usual:
                self._generation = sizes
        lacking = {n: with_slack(size) for n, size in enumerate(sizes) if n not in found}
        try:
            if not self._has_room(sum(lacking.values()), training=True):
                self.free_spare_files()
            for number in list(lacking):
                size = lacking.pop(number)
                found[number] = self._add(size, sum(lacking.values()), training=True, taken=True)
        except BaseException:
            self.give_back(found.values())
            raise
        for each in found.values():
            if not each.is_ready:
                each.buffer.populate()
        return [(file, found[number]) for number, (file, _) in enumerate(plan)]

    def give_back(self, files: Iterable[PoolFile]) -> None:
        """Ends a save's use of these files. Those that it has not linked are free at once."""
        for each in files:
            each.taken, each.held_at = False, time.monotonic()

    def free_spare_files(self) -> None:
        """Deletes all files that neither a save nor a checkpoint uses."""
        with self._lock:
            self._delete([each for each in self._files if each.is_free])

    def _free_frozen_files(self) -> None:
        """Deletes the files of frozen weights that no save links, and announces their size."""
        freed = 0
        for path in frozen_folder(self._memory).glob("*.safetensors"):
            with contextlib.suppress(FileNotFoundError):
                if (status := path.stat()).st_nlink == 1:
                    path.unlink()
                    freed += status.st_size
        if freed:  # the next save in memory has to write them again
            needed = shared_memory.announced(self._memory).get(self._folder.name, 0)
            shared_memory.announce(self._memory, needed + freed)

    def trim(self) -> None:
        """Deletes the free files that the next save will not need, or all if memory is short."""
        # A peer's save for a notice must never be refused for files that are merely convenient.
        has_room = shared_memory.has_room(self._memory, self._shard_bytes())
        idle_seconds = _IDLE_SECONDS if has_room else 0
        with self._lock:
            self._delete([each for each in self._files if not _links(each.path)])
            free = [each for each in self._files if each.is_free]
            if self._generation is not None:
                # While the pool holds no save, one generation is for the next and one for after it.
                wanted = self._generation * (2 if len(free) == len(self._files) else 1)
                idle_since = time.monotonic() - idle_seconds
                suiting = [each for each in free if not _unmatched([each], self._generation)]
                recent = [each for each in suiting if each.held_at > idle_since]
                self._delete([each for each in _unmatched(free, wanted) if each not in recent])
        if not shared_memory.has_room(self._memory, 1):  # it is at its budget or over
            self.free_spare_files()
            if not free:  # only as a last resort, since they take longest to write again
                self._free_frozen_files()

    def grow(self) -> None:
        """Adds the files that the next save would lack, if it lacked some at the last call too."""
        with self._lock:
            free = [each.capacity for each in self._files if each.is_free]
            sizes = [] if any(each.taken for each in self._files) else self._generation or []
            is_holding = len(free) < len(self._files)
        found = zip(sizes, match(sizes, free), strict=True)
        lacking = [with_slack(size) for size, index in found if index is None and is_holding]
        was_lacking, self._is_lacking = self._is_lacking, bool(lacking)
        if not (was_lacking and lacking):
            return
        shard = max(self._shard_bytes(), sum(sizes))
        while lacking:
            size = lacking.pop()
            self._add(size, sum(lacking) + _SHARDS_LEFT_FREE * shard, training=True, taken=False)

    def _shard_bytes(self) -> int:
        """Returns the size of a shard, which has the files of all of a pod's ranks."""
        return sum(shared_memory.announced(self._memory).values())

    def _run(self) -> None:
        """Serves `prepare`, and resizes the pool now and then, until the tier is deleted."""
        while (self._folder / _LOCK).exists() or not self._requests.empty():
            with contextlib.suppress(queue.Empty):
                self._requests.get(timeout=_TRIM_SECONDS)()
            with contextlib.suppress(OSError):
                self.trim()
                self.grow()
            self._get_ready()
        self._files = []
        self._owner.close()

    def _fill(self, training: bool, fall_back: Callable[[], None]) -> bool:
        """Adds files until the pool has two generations, and returns whether they fit."""
        try:
            with self._lock:
                # A checkpoint that still links one of these keeps it until the sidecar is done.
                untaken = [each for each in self._files if not each.taken]
                self._delete(_unmatched(untaken, 2 * (self._generation or [])))
            self._get_ready()
            while lacking := self._lacking():
                self._add(lacking[0], sum(lacking[1:]), training, taken=False)
                self._get_ready()
        except OSError:
            if training:
                self.free_spare_files()
                with contextlib.suppress(RuntimeError):  # Python is exiting
                    fall_back()
                self._free_frozen_files()
            return False
        return True

    def _lacking(self) -> list[int]:
        """Returns the sizes of the files that the pool lacks for two generations."""
        with self._lock:
            wanted = 2 * (self._generation or [])
            found = match(wanted, [each.capacity for each in self._files])
        return [with_slack(size) for size, i in zip(wanted, found, strict=True) if i is None]

    def _get_ready(self) -> None:
        """Maps the pages of new files, and starts to pin them if the tensors are on a GPU."""
        for each in list(self._files):
            if not (each.is_ready or each.taken):
                each.buffer.use_huge_pages()  # pinned pages could not be moved any more
                each.buffer.populate()
                each.is_ready = True
            if each.is_ready and self._device is not None:
                each.buffer.start_pinning(self._device)

    def _add(self, size: int, later: int, training: bool, taken: bool) -> PoolFile:
        """Adds a file of `size` bytes, if the tier has room for it and for `later` more bytes."""
        path = self._folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        try:
            with path.open("xb") as file:
                # In pieces, since the pod's other ranks allocate at the same time.
                for offset in range(0, size, host_memory.PIECE_BYTES):
                    if not self._has_room(size + later - offset, training):
                        raise OSError(
                            errno.ENOSPC,
                            f"the memory tier has no room for {-(-(size + later) >> 20)} MiB more "
                            "of this rank's tensors. Raise the container's memory limit",
                        )
                    # A page that the file system could not supply later would be a SIGBUS.
                    length = min(host_memory.PIECE_BYTES, size - offset)
                    os.posix_fallocate(file.fileno(), offset, length)
            added = PoolFile(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        added.taken = taken
        with self._lock:
            self._files.append(added)
        return added

    def _has_room(self, size: int, training: bool) -> bool:
        return size <= _UNCHECKED_BYTES or shared_memory.has_room(self._memory, size, training)

    def _delete(self, files: Sequence[PoolFile]) -> None:
        """Removes files from the pool. The kernel frees each once it is unpinned and unmapped."""
        for each in files:
            each.path.unlink(missing_ok=True)
            self._files.remove(each)


def frozen_folder(memory: Path) -> Path:
    """Returns the folder in the memory tier that keeps this rank's files of frozen weights."""
    return memory / shared_memory.POOL / f"frozen-{os.environ.get('LOCAL_RANK', '0')}"


def _unmatched(files: Sequence[PoolFile], sizes: Sequence[int]) -> list[PoolFile]:
    """Returns the pool files that are left over once each of `sizes` has one that suits it."""
    used = set(match(sizes, [each.capacity for each in files]))
    return [each for index, each in enumerate(files) if index not in used]


def _links(path: Path) -> int:
    try:
        return path.stat().st_nlink
    except FileNotFoundError:
        return 0
