"""Lets a sidecar have its pod's launcher allocate files in the memory tier.

The pages of a tmpfs count against the limit of the container that allocates them, and the sidecar's
limit is small. So the sidecar passes an empty file over a Unix socket to the launcher, which checks
the tier's budget and allocates the file. A connection carries one request, which is a size in
decimal with or without a descriptor, and one answer, which is an error number and a text.
"""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

from laststep_common.formats import shared_memory
from laststep_common.host_memory import PIECE_BYTES

SOCKET_FILE = "laststep.allocator"
TIMEOUT_SECONDS = 120.0
_MAX_PACKET_BYTES = 4096


def require_room(memory: Path, size: int) -> None:
    """Raises `OSError` with `ENOSPC` unless the tier in `memory` may grow by `size` bytes.

    It reserves nothing. It raises another `OSError` if no launcher listens.
    """
    _request(memory, size, [])


def allocate(memory: Path, descriptor: int, size: int) -> None:
    """Grows a file of the tier to `size` bytes, at the cost of the trainer's container.

    It raises as `require_room` does, and the file is then empty.
    """
    _request(memory, size, [descriptor])


def _request(memory: Path, size: int, descriptors: list[int]) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        try:
            with _address(memory) as address:
                launcher.connect(address)  # with a timeout, it would fail if the backlog is full
        except OSError as error:  # a peer would pass it on, where it reads as a network's fault
            raise OSError(error.errno, "the pod's launcher is not running") from None
        launcher.settimeout(TIMEOUT_SECONDS)
        socket.send_fds(launcher, [str(size).encode()], descriptors)
        code, _, why = launcher.recv(_MAX_PACKET_BYTES).decode(errors="replace").partition(" ")
    if not code.isdecimal():
        raise ConnectionResetError(errno.ECONNRESET, "the launcher has not answered")
    if int(code):
        raise OSError(int(code), why)


@contextlib.contextmanager
def _address(memory: Path) -> Iterator[str]:
    """Yields a path of the socket that is within the 108 bytes that an address can hold."""
    folder = os.open(memory, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_FILE}"
    finally:
        os.close(folder)


class Allocator:
    """The server for the tier in the folder `memory`, which answers on threads until `close`."""

    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._lock = threading.Lock()
        self._allocating = 0
        """The bytes that have been approved, but may not show as used yet."""
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            (memory / SOCKET_FILE).unlink(missing_ok=True)
            with _address(memory) as address:
                self._listener.bind(address)
            (memory / SOCKET_FILE).chmod(0o666)  # the sidecar may run as another user
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="laststep-allocator", daemon=True).start()

    def close(self) -> None:
        """Stops accepting requests."""
        if not self._closed.is_set():
            self._closed.set()
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                client, _ = self._listener.accept()
                threading.Thread(target=self._answer, args=(client,), daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads for now
                self._closed.wait(0.1)

    def _answer(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, contextlib.ExitStack() as opened:
            client.settimeout(TIMEOUT_SECONDS)
            request, descriptors, _, _ = socket.recv_fds(client, _MAX_PACKET_BYTES, 1)
            for descriptor in descriptors:
                opened.callback(os.close, descriptor)
            try:
                if not request.isdigit():
                    raise OSError(errno.EINVAL, "the size must be a number of bytes")
                if descriptors:
                    self._allocate(descriptors[0], int(request))
                else:
                    self._require_room(int(request))
                answer = "0"
            except OSError as error:
                answer = f"{error.errno or errno.EIO} {error.strerror}"
            opened.close()  # so that the pages are freed as soon as the client deletes the file
            client.send(answer.encode())

    def _allocate(self, descriptor: int, size: int) -> None:
        """Allocates a file piece by piece, since the ranks may be taking memory meanwhile."""
        try:
            for offset in range(os.fstat(descriptor).st_size, size, PIECE_BYTES):
                length = min(PIECE_BYTES, size - offset)
                with self._lock:
                    self._require_room(size - offset)
                    self._allocating += length
                try:
                    os.posix_fallocate(descriptor, offset, length)
                finally:
                    with self._lock:
                        self._allocating -= length
        except OSError:
            os.ftruncate(descriptor, 0)
            raise

    def _require_room(self, size: int) -> None:
        memory = self._memory
        promised = self._allocating + shared_memory.unwritten(memory)
        if not shared_memory.has_room(memory, size + promised, shared_memory.has_trained(memory)):
            raise OSError(errno.ENOSPC, shared_memory.NO_ROOM)
