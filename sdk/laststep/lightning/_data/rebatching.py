"""Shares out the rest of an epoch when the number of ranks or the batch size has changed.

PyTorch's samplers put the whole dataset in one order, and the ranks take samples from it in turn.
So the samples that have been used are a prefix of that order, and the rest can be batched anew.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from laststep.torch._sources.held_generators import HeldGenerators


@dataclass(frozen=True)
class EpochRemainder:
    """The rest of an epoch after a change of batch size or world size, and how it is batched."""

    order: Mapping[str, Any]
    """The order of the epoch's samples, as `order_of` described it when the epoch began."""
    first_sample: int
    """The index, in the epoch's `order`, of the first sample that is left."""
    batch_size: int
    replicas: int
    """The number of data-parallel ranks."""
    drop_last: bool | None
    """Whether a short last batch is dropped, or `None` if PyTorch itself batched the epoch."""

    def step_sizes(self) -> Iterator[int]:
        """Yields the global batch size, summed over all ranks, of each remaining batch."""
        left, full = self.order["samples"] - self.first_sample, self.batch_size * self.replicas
        while left >= (full if self.drop_last else 1):
            size = min(left, full)
            leaves_too_few = full < left < full + self.replicas and left >= 2 * self.replicas
            if leaves_too_few and self.drop_last is False:
                size = left - self.replicas  # so that the last batch has a sample for each rank
            yield size
            left -= size

    def samples_used(self, batches: int) -> int:
        """Returns how many of the epoch's samples are used once each rank takes `batches` more."""
        return self.first_sample + sum(itertools.islice(self.step_sizes(), batches))

    def batches(self, rank: int) -> list[list[int]]:
        """Returns one rank's batches of indices. A last batch with too few samples repeats some."""
        indices, start, batches = _indices(self.order), self.first_sample, []
        for size in self.step_sizes():
            step = indices[start : start + size]
            batches.append(step[rank :: self.replicas] or [step[rank % size]])
            start += size
        return batches


def order_of(loader: Any, world_size: int) -> dict[str, Any] | None:
    """Describes the order in which all ranks together go through a DataLoader's dataset.

    Returns `None` if the loader's samplers are not ones whose order is known.
    """
    if type(loader.batch_sampler) is not data.BatchSampler:
        return None
    sampler: Any = loader.batch_sampler.sampler
    if sampler.__class__ is data.DistributedSampler:
        kind = "distributed" if sampler.shuffle else "sequential"
        return {"kind": kind, "samples": len(loader.dataset), "seed": sampler.seed}
    if world_size == 1 and type(sampler) is data.SequentialSampler:
        return {"kind": "sequential", "samples": len(sampler)}
    if world_size == 1 and type(sampler) is data.RandomSampler and not sampler.replacement:
        return {"kind": "random", "samples": len(sampler), "of": len(sampler.data_source)}
    return None


def shuffle_state(draws: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the state of the random generator from which a `RandomSampler` shuffled an epoch.

    `draws` is the saved `DrawLog` of that epoch: the random states that its loader drew from.
    """
    ((path, state),) = draws["entries"][max(draws["entries"])].items()
    return {"torch" if path == "torch" else "/own": state}


def _indices(order: Mapping[str, Any]) -> list[int]:
    """Returns the dataset's indices in an epoch's sample order, given a result of `order_of`."""
    samples: Any = range(order.get("of", order["samples"]))
    if order["kind"] == "sequential":
        return list(samples)
    if order["kind"] == "distributed":
        sampler: Any = data.DistributedSampler(samples, num_replicas=1, rank=0, seed=order["seed"])
        sampler.set_epoch(order["epoch"])
        return list(sampler)
    own = torch.Generator() if "/own" in order["state"] else None
    with torch.random.fork_rng(devices=[]):
        HeldGenerators({"own": own}, with_globals=True).restore(order["state"])
        return list(data.RandomSampler(samples, num_samples=order["samples"], generator=own))
