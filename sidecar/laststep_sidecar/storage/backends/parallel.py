"""Runs several transfers at once, within limits on their number and their memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")

FILES_AT_ONCE = 4
REQUESTS_AT_ONCE = 16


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
