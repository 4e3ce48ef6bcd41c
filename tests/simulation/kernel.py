"""Provides a virtual clock, and runs coroutines on it without asyncio.

Everything runs from one queue of events, and all randomness comes from one generator, so a seed
determines a whole run. A dead process gets no more events, and a frozen one gets them late.
"""

import collections
import contextlib
import heapq
import itertools
import random
import types
from asyncio import CancelledError

EPOCH = 1_800_000_000.0
LONGEST_HICCUP_SECONDS = 2.5


class Kernel:
    """The event queue and the virtual clock, which also serves as the sidecars' `Clock`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 0.0
        self.task = None
        self.stopped = False
        self._events = []
        self._order = itertools.count()
        self._coroutines = []

    def monotonic(self):
        return self.now + 1000

    def time(self):
        return self.now + EPOCH

    def after(self, seconds, action, process=None):
        """Schedules `action`. It is dropped or delayed if `process` is dead or frozen by then."""
        heapq.heappush(self._events, (self.now + seconds, next(self._order), process, action))

    def spawn(self, coroutine, process=None):
        """Starts a coroutine, which runs for as long as `process` lives, and returns its task."""
        self._coroutines.append(coroutine)
        task = Task(self, coroutine, process)
        self.after(0, task.resume, process)
        return task

    def run(self):
        """Runs events in the order of their times, until none is left or `stopped` is set."""
        events = self._events
        try:
            while events and not self.stopped:
                self.now, _, process, action = heapq.heappop(events)
                if process is None:
                    action()
                elif process.alive:
                    if process.host.frozen:
                        process.host.backlog.append((process, action))
                    elif process.paused_until > self.now:
                        lateness = process.paused_until - self.now + self.random.random() * 0.05
                        self.after(lateness, action, process)
                    else:
                        action()
        finally:
            for coroutine in self._coroutines:
                with contextlib.suppress(RuntimeError):  # it awaits in a `finally` block
                    coroutine.close()


class Task:
    """A running coroutine, which yields either seconds to sleep or a `Flag` to wait for."""

    def __init__(self, kernel, coroutine, process):
        self._kernel, self._coroutine, self.process = kernel, coroutine, process
        self.token = None
        """The token of the attempt that the coroutine is working for."""
        self._is_cancelled = False

    def cancel(self):
        """Raises `CancelledError` in the coroutine when its present wait ends."""
        self._is_cancelled = True

    def resume(self):
        self._kernel.task = self
        try:
            if self._is_cancelled:
                self._is_cancelled = False
                wanted = self._coroutine.throw(CancelledError())
            else:
                wanted = self._coroutine.send(None)
        except StopIteration:
            return
        if type(wanted) is Flag:
            wanted.waiter = self
        else:
            self._kernel.after(wanted, self.resume, self.process)


@types.coroutine
def sleep(seconds):
    """Suspends the calling coroutine for that many virtual seconds."""
    yield seconds


class Flag:
    """An event for one waiter. Awaiting the flag waits until it is set, and then clears it."""

    def __init__(self, kernel):
        self._kernel = kernel
        self.is_set = False
        self.waiter = None

    def set(self):
        self.is_set = True
        if waiter := self.waiter:
            self.waiter = None
            self._kernel.after(0, waiter.resume, waiter.process)

    def __await__(self):
        if not self.is_set:
            yield self
        self.is_set = False


class Host:
    """A machine, which faults can freeze, slow down or cut off from the store."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.frozen = False
        self.backlog = []
        self.slow_until = 0.0
        self.partitions = 0
        """How many faults are keeping the machine from reaching the store."""

    def thaw(self):
        """Unfreezes the machine, and delivers the events that its processes have missed."""
        self.frozen = False
        for process, action in self.backlog:
            self.kernel.after(self.kernel.random.random() * 0.05, action, process)
        self.backlog = []


class Process:
    """A process on a host, whose events run only while it is alive and not paused."""

    def __init__(self, host, name):
        self.kernel, self.host, self.name = host.kernel, host, name
        self.alive = True
        self.paused_until = 0.0

    def __repr__(self):
        return self.name

    def after(self, seconds, action):
        self.kernel.after(seconds, action, self)

    def spawn(self, coroutine):
        self.kernel.spawn(coroutine, self)

    def latency(self, most):
        """Returns a random delay for one message or operation: up to `most`, or more on a slow
        host.
        """
        chance = self.kernel.random.random
        if self.kernel.now < self.host.slow_until and chance() < 0.3:
            return chance() * LONGEST_HICCUP_SECONDS
        return (0.05 + 0.95 * chance()) * most


class Channel:
    """A one-way connection that delivers messages late, in order, and in batches."""

    def __init__(self, receiver, most_seconds, deliver):
        self._receiver, self._most, self._deliver = receiver, most_seconds, deliver
        self._queue = collections.deque()

    def send(self, item):
        lag = self._receiver.latency(self._most)
        self._queue.append((self._receiver.kernel.now + lag, item))
        if len(self._queue) == 1:
            self._receiver.after(lag, self._drain)

    def _drain(self):
        queue, now = self._queue, self._receiver.kernel.now
        batch = []
        while queue and queue[0][0] <= now + self._most / 2:
            batch.append(queue.popleft()[1])
        if queue:
            self._receiver.after(queue[0][0] - now, self._drain)
        self._deliver(batch)
