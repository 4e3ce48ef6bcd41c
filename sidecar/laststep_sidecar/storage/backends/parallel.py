"""Runs several transfers at once, within limits on their number and memory, and cancels them."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")

FILES_AT_ONCE = 4
REQUESTS_AT_ONCE = 16
CANCEL_SECONDS = 0.05
PROBE_TIMEOUT_SECONDS = 10.0


async def each(calls: Iterable[Awaitable[T]], at_once: int = FILES_AT_ONCE) -> list[T]:
    """Awaits the calls a few at a time, and returns their results in order.

    The first error cancels the rest, and is raised as it is.
    """
    remaining = enumerate(calls)
    results: dict[int, T] = {}

    async def work() -> None:
        for index, call in remaining:
            results[index] = await call

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(at_once):
                tasks.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in sorted(results)]


def in_thread(function: Callable[..., T], *arguments: Any) -> Awaitable[T]:
    """Calls a blocking function on a new thread, which no pool limits and no exit waits for."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def with_descriptor(file: BinaryIO, transfer: Callable[[int, threading.Event], T]) -> T:
    """Runs a blocking transfer to or from an open file on a thread, and returns its result.

    The thread outlives a task that is cancelled. So `transfer` gets a descriptor of its own, and an
    event that is set once nobody waits for it.
    """
    descriptor, stopped = os.dup(file.fileno()), threading.Event()

    def run() -> T:
        try:
            return transfer(descriptor, stopped)
        finally:
            os.close(descriptor)

    try:
        return await in_thread(run)
    finally:
        stopped.set()


async def unless(is_cancelled: Callable[[], bool], call: Awaitable[T]) -> T:
    """Awaits a call, but cancels it and raises `OSError` once `is_cancelled` returns true."""
    task = asyncio.ensure_future(call)
    try:
        while not is_cancelled():
            if (await asyncio.wait([task], timeout=CANCEL_SECONDS))[0]:
                return task.result()
    finally:
        task.cancel()
    raise OSError("the transfer is no longer wanted")


@contextlib.asynccontextmanager
async def probing(path: object) -> AsyncIterator[None]:
    """Raises `OSError` if the block, which tests the storage at `path`, gets no answer in time."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise OSError(f"{path}: no answer within {PROBE_TIMEOUT_SECONDS:g} s") from None


class Budget:
    """A semaphore that counts bytes. A request for more than the total is granted the total."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._turn, self._returned = asyncio.Lock(), asyncio.Event()

    @contextlib.asynccontextmanager
    async def taking(self, amount: int) -> AsyncIterator[None]:
        """Waits until this many bytes are free, and holds them for the duration of the block."""
        amount = min(amount, self._total)
        async with self._turn:
            while self._free < amount:
                self._returned.clear()
                await self._returned.wait()
            self._free -= amount
        try:
            yield
        finally:
            self._free += amount
            self._returned.set()
