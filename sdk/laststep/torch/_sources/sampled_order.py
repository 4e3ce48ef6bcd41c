"""Draws the order of a `Loader`'s epochs from the script's sampler or batch sampler."""

from __future__ import annotations

import itertools
import types
from collections import Counter
from typing import Any

from laststep._runtime.peers import Peers
from laststep.errors import UsageError
from laststep.torch._introspection import script
from laststep.torch._random import derive, seeded
from laststep.torch._sources.checksums import sample_checksum
from laststep.torch._sources.sampler_state import SamplerState
from laststep.torch._sources.script_loaders.parts import samplers_of
from laststep.torch._sources.seeding import DatasetGenerators

_CHECKED = 1024
_built: Counter[int] = Counter()


class SampledOrder:
    """Gives each epoch's indices, or lists of indices, as a function of the seed and the epoch.

    The sampler runs with its own and the global generators seeded, and with `set_epoch` called. It
    counts as split by rank if `presharded` says so, or if it has a `num_replicas` above 1.
    """

    def __init__(self, sampler: Any, yields_batches: bool, presharded: bool, size: int) -> None:
        if hasattr(sampler, "__next__"):
            raise TypeError("a sampler must start anew at each iter(), and an iterator does not")
        self._sampler, self.yields_batches = sampler, yields_batches
        holder = types.SimpleNamespace(dataset=None, _index_sampler=sampler)
        self._layers, self._state = samplers_of(holder), SamplerState(holder)
        replicas = (getattr(each, "num_replicas", None) or 1 for each in self._layers)
        self.by_rank = presharded or max(replicas) > 1
        self._most = None if hasattr(self._layers[-1], "__len__") else 10 * size + 1_000_000
        """How many items a sampler without a length may give before it counts as endless."""
        self._drawn: tuple[int, int, list[Any]] | None = None
        """The seed, the epoch and the order of the latest draw."""
        self._changes_itself: bool | None = None
        """Whether an epoch leaves a count or an order in the sampler, once that is known."""
        _built[site := script.site(script.stack())] += 1
        self._name = f"sampler/{site}/{_built[site]}"

    def of(self, seed: int, epoch: int) -> list[Any]:
        """Returns the order of an epoch."""
        if self._drawn and self._drawn[:2] == (seed, epoch):
            return self._drawn[2]
        first = self._drawn[1] + 1 if self._drawn and self._drawn[0] == seed else 0
        if first > epoch or not first:
            self._state.restore({})
            first = 0
        for each in range(first, epoch + 1):
            if each == epoch or self._changes_itself is not False:
                self._drawn = seed, each, self._draw(seed, each)
        assert self._drawn is not None
        return self._drawn[2]

    def _draw(self, seed: int, epoch: int) -> list[Any]:
        """Reads the sampler once, for `epoch`."""
        for layer in self._layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)
        before, seed = self._state.changed(), derive(seed, epoch, "sampler")
        with seeded(seed), DatasetGenerators(self._sampler, None).seeded(seed):
            order = list(itertools.islice(self._sampler, self._most))
        if len(order) == self._most:
            raise ValueError(
                "the sampler does not end, and a Loader draws a whole epoch at once: make it end, "
                "or give the State a plain DataLoader"
            )
        if self._changes_itself is None:
            self._changes_itself = sample_checksum(before) != sample_checksum(self._state.changed())
        return order

    def require_agreement(self, epoch: int, order: list[Any]) -> None:
        """Raises `UsageError` if another rank has drawn an order that does not go with `order`."""
        if (peers := Peers.of_process_group(self._name)) is None or peers.world_size == 1:
            return
        mine = len(order) if self.by_rank else checksum(order)
        if peers.propose(str(epoch), mine) == mine:
            return
        if self.by_rank:
            raise UsageError(
                f"the sampler gives each rank another length in epoch {epoch}, so some ranks would "
                "wait for the others for ever: make the lengths equal"
            )
        raise UsageError(
            f"the sampler gives each rank another order in epoch {epoch}, and the Loader shares "
            "out one order. Pass presharded=True if it yields only this rank's samples, or else "
            "build it alike on all ranks"
        )


def checksum(order: list[Any]) -> int:
    """Returns a checksum of an order's length and of a sample of its items."""
    return sample_checksum([len(order), order[:: len(order) // _CHECKED + 1]])
