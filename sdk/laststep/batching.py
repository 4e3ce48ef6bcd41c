"""Keeps the global batch the same at any world size, for any framework."""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass

__all__ = ["MicroBatch", "accumulation_steps", "micro_batches"]

_SIZES_SHOWN = 12


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward pass on one rank, as `micro_batches` returns them.

    Example:
        ```python
        (micro,) = micro_batches(samples=8, batch_size=4, rank=1, world_size=2)
        assert (list(micro.positions), micro.weight) == ([1, 3, 5, 7], 1.0)
        ```
    """

    positions: range
    """The indexes of the micro-batch's samples within the step's global batch."""
    weight: float
    """The factor for the micro-batch's mean loss.

    It assumes that gradients are summed over micro-batches and averaged over ranks, as in DDP.
    """


def micro_batches(samples: int, batch_size: int, rank: int, world_size: int) -> list[MicroBatch]:
    """Splits a step's global batch among the ranks, and returns one rank's micro-batches.

    It uses the fewest micro-batches that `batch_size` allows. All ranks get the same number, since
    each pass may hold collectives. If there are too few samples for that, the last micro-batches
    repeat a sample with a weight of 0.

    Args:
        samples: The number of samples in the step, over all ranks.
        batch_size: The most samples that one micro-batch may hold.
        rank: The data-parallel rank whose micro-batches are wanted.
        world_size: The number of data-parallel ranks.

    Returns:
        The rank's micro-batches. With their weights, the step's gradient is the mean over all
            samples, whatever the world size.

    Raises:
        ValueError: A size is not a positive integer, or `rank` is not below `world_size`.

    Example:
        ```python
        for micro in micro_batches(len(batch), 32, job.rank, job.world_size):
            loss = mean_loss([batch[i] for i in micro.positions])
            (loss * micro.weight).backward()
        optimizer.step()
        ```
    """
    samples, batch_size = positive(samples, "samples"), positive(batch_size, "batch_size")
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1 = {world_size - 1}, not {rank}")
    passes = -(-samples // (batch_size * world_size))
    count = passes * world_size
    batches = []
    for index in range(rank, count, world_size):
        positions = range(index, samples, count)
        weight = len(positions) * world_size / samples
        batches.append(MicroBatch(positions or range(samples)[index % samples :][:1], weight))
    return batches


def accumulation_steps(
    global_batch_size: int, batch_size: int, world_size: int | None = None
) -> int:
    """Returns how many equal micro-batches each rank must accumulate to reach a global batch.

    Args:
        global_batch_size: The number of samples in a step, over all ranks.
        batch_size: The number of samples in one micro-batch on one rank.
        world_size: The number of data-parallel ranks. The default is `WORLD_SIZE` from the
            environment, or else 1.

    Returns:
        The value for a trainer's setting such as `gradient_accumulation_steps`.

    Raises:
        ValueError: A size is not a positive integer, or the ranks cannot share the global batch
            equally. The message then lists the world sizes that can.

    Example:
        ```python
        assert accumulation_steps(global_batch_size=256, batch_size=8, world_size=4) == 8
        ```
    """
    total = positive(global_batch_size, "global_batch_size")
    batch_size = positive(batch_size, "batch_size")
    ranks = int(os.environ.get("WORLD_SIZE", 1)) if world_size is None else world_size
    count, rest = divmod(total, batch_size)
    if rest:
        raise ValueError(
            f"global_batch_size {total} is not a multiple of batch_size {batch_size}. Choose a "
            f"batch_size that divides it"
        )
    if count % positive(ranks, "world_size"):
        fitting = [str(size) for size in range(1, min(count, 1 << 16) + 1) if count % size == 0]
        more = " and more" if len(fitting) > _SIZES_SHOWN else ""
        raise ValueError(
            f"{ranks} ranks cannot share a global batch of {total} equally in micro-batches of "
            f"{batch_size}. These numbers of ranks can: {', '.join(fitting[:_SIZES_SHOWN])}{more}. "
            "Keep the job to such sizes with spec.allowedWorkers"
        )
    return count // ranks


def positive(value: int, name: str) -> int:
    """Returns `value` as an `int`. Raises `ValueError`, naming `name`, unless it is at least 1."""
    if not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return operator.index(value)
