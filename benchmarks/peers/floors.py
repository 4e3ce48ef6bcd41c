"""Times the plain copies with which the rows are compared."""

import ctypes
import mmap
import socket
import statistics
import threading
import time

from benchmarks.peers import link

REPEATS = 3
TCP_COPY = (
    "one connection, sendall() from filled memory, recv_into() newly mapped private memory with "
    "4 KiB pages; no checksum, no file, and the state is not copied first"
)
MEMCPY = "one thread's memmove() between buffers whose pages are already mapped"


def _memory(size, filled=True):
    flags = mmap.MAP_PRIVATE | (mmap.MAP_POPULATE if filled else 0)
    memory = mmap.mmap(-1, size, flags=flags)
    if not filled:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


def warm_free_memory(size):
    """Touches and frees memory. On a virtual machine, idle memory is far slower to touch."""
    _memory(size).close()


def memcpy_seconds(size):
    """Returns the median time of a `MEMCPY` of `size` bytes."""
    buffers = [(ctypes.c_char * size).from_buffer(_memory(size)) for _ in range(2)]
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        ctypes.memmove(*buffers, size)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def tcp_seconds(size):
    """Returns the median time of a `TCP_COPY` of `size` bytes, from a pod's address."""
    with _memory(size) as source, socket.create_server((link.address(0), 0)) as server:
        return statistics.median(_tcp_copy(source, server) for _ in range(REPEATS))


def _tcp_copy(source, server):
    warm_free_memory(len(source))
    with (
        _memory(len(source), filled=False) as target,
        memoryview(target) as view,
        socket.create_connection(server.getsockname()) as receiving,
        server.accept()[0] as sending,
    ):
        sender = threading.Thread(target=sending.sendall, args=[source])
        start, done = time.perf_counter(), 0
        sender.start()
        while done < len(view):
            done += receiving.recv_into(view[done:], 0, socket.MSG_WAITALL)
        seconds = time.perf_counter() - start
        sender.join()
    return seconds
