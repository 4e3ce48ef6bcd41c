"""Decides whether ranks can train on after the state's `save` has raised an exception on one.

A rank that leaves `save` early may skip a collective, such as a barrier, that the others wait in.
Its next all-reduce would then be matched with that barrier, and NCCL would hang or mix the data. So
each rank publishes how many collectives it has issued during the save, and training goes on only if
the counts are equal.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from laststep._adapters.base import Adapter
from laststep._runtime import peers
from laststep._runtime.peers import Peers

PATIENCE_SECONDS = 600.0
"""How long a rank whose save has raised waits for the other ranks to finish their saves."""
_POLL_SECONDS = 0.05
_CALLS_KEPT = 16
_UNCOUNTED_LIBRARIES = ("mpi4py.MPI", "horovod", "torch_xla", "cupy.cuda.nccl", "paddle")


@dataclass(frozen=True)
class Progress:
    """The number of collectives that one rank has issued so far in its part of a save.

    It covers one call: of the state's `save`, or of `result()` on the future that `save` returned.
    """

    collectives: Mapping[str, int]
    """How many collectives the rank has issued in the call, by the name of the process group."""
    returned: bool = False
    """Whether the call has returned or raised."""
    continues: bool = False
    """Whether the call has returned a future-like object, whose `result` may issue collectives."""


def in_step(own: Progress, others: Sequence[Progress | None]) -> bool | None:
    """Returns whether a rank whose save has raised has issued as many collectives as the others.

    `own` holds that rank's counts, and `others` those of each rank, or `None` if it has published
    none. The result is `None` while it is too early to tell, because some rank is still saving.
    """
    for other in filter(None, others):
        shared = own.collectives.keys() & other.collectives.keys()
        ahead = [other.collectives[group] - own.collectives[group] for group in shared]
        if other.continues or any(n > 0 or (n < 0 and other.returned) for n in ahead):
            return False
    return True if all(other and other.returned for other in others) else None


class Lockstep:
    """Runs a state's `save`, and detects if an exception made this rank skip a collective.

    It does the same for `result()` of the future-like object that `save` may return. After such a
    failure `broken` is true, and training cannot go on.
    """

    def __init__(self, state: object, world_size: int, name: str) -> None:
        self._world_size, self._name = world_size, f"{name}/saves"
        # An adapter reports a local failure through a future, and raises only for any other.
        self._counts = world_size > 1 and not isinstance(state, Adapter)
        self.broken = False
        """Whether a call has raised in a way that may have put the ranks out of step."""

    def run(self, number: int, call: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        """Runs one part of a save, `call`, and returns its result and any exception as a pair.

        If the exception may have made this rank skip a collective, this sets `broken`. `number`
        identifies the call among the attempt's saves, and is the same on all ranks.
        """
        publisher = self._publisher(number)
        result = failure = None
        try:
            result = call()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # asyncio's CancelledError, for one, is no Exception
            failure = error
        finally:
            if publisher:
                publisher.finish(continues=hasattr(result, "result"))
        if failure is not None and self._world_size > 1:
            self.broken = self.broken or not _can_train_on(publisher)
        return result, failure

    def _publisher(self, number: int) -> _Publisher | None:
        channel = Peers.of_process_group(self._name) if self._counts else None
        try:
            return _Publisher(channel, number) if channel else None
        except (AttributeError, RuntimeError):  # a backend that does not count its collectives
            return None


def _can_train_on(publisher: _Publisher | None) -> bool:
    """Returns whether a rank whose save has raised is sure to have skipped no collective.

    `publisher` compares the ranks' counts of collectives, and is `None` if they were not counted.
    With JAX or MPI, whose collectives cannot be counted, the answer is always no.
    """
    if peers.jax_cluster() or any(name in sys.modules for name in _UNCOUNTED_LIBRARIES):
        return False
    return publisher.others_are_in_step() if publisher else not peers.torch_distributed()


class _Publisher:
    """Tells the other ranks how many collectives this rank has issued in the state's `save`.

    The counts go through PyTorch's key-value store. A thread updates them during the call, since a
    `save` that is stuck in a collective may never return.
    """

    def __init__(self, channel: Peers, call: int) -> None:
        self._channel, self._call = channel, call
        self._groups = dict(peers.torch_distributed().distributed_c10d._world.pg_names)
        self._before = self._totals()
        self._own = Progress(self._issued())
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="laststep-count", daemon=True)
        self._thread.start()

    def _totals(self) -> dict[str, int]:
        groups = self._groups.items()
        return {name: group._get_sequence_number_for_group() for group, name in groups}

    def _issued(self) -> dict[str, int]:
        return {name: total - self._before[name] for name, total in self._totals().items()}

    def _follow(self) -> None:
        with contextlib.suppress(RuntimeError):
            while not self._finished.wait(_POLL_SECONDS):
                if (issued := self._issued()) != self._own.collectives:
                    self._publish(Progress(issued))

    def _publish(self, progress: Progress) -> None:
        self._own = progress
        self._channel.put(f"{self._call}/{self._channel.rank}", vars(progress))

    def finish(self, continues: bool) -> None:
        """Publishes this rank's final count of collectives, once its call of `save` has ended.

        `continues` says that the call has returned a future, which may issue more collectives. An
        old call's entry is deleted, so that the key-value store does not grow.
        """
        self._finished.set()
        self._thread.join()
        with contextlib.suppress(RuntimeError):  # the store's host has gone, and the attempt too
            self._publish(Progress(self._issued(), returned=True, continues=continues))
            self._channel.delete(f"{self._call - _CALLS_KEPT}/{self._channel.rank}")

    def others_are_in_step(self) -> bool:
        """Waits for the other ranks' saves, and returns whether all issued the same collectives."""
        others: list[Progress | None] = [None] * self._channel.world_size
        deadline = time.monotonic() + PATIENCE_SECONDS
        with contextlib.suppress(RuntimeError):
            while time.monotonic() < deadline:
                for rank, known in enumerate(others):
                    if not (known and known.returned):
                        published = self._channel.peek(f"{self._call}/{rank}")
                        others[rank] = Progress(**published) if published else None
                if (verdict := in_step(self._own, others)) is not None:
                    return verdict
                time.sleep(_POLL_SECONDS)
        return False
