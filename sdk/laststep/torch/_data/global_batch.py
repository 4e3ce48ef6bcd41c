"""Defines `GlobalBatch`, which a `Loader` with a `global_batch_size` yields for each step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


class GlobalBatch:
    """This rank's micro-batches of one training step, each with the weight for its loss.

    A `Loader` with a `global_batch_size` yields one for each step; scripts do not build them.
    Multiply each micro-batch's mean loss by its weight before `backward()`. Once DDP or FSDP has
    averaged the ranks' gradients, they are those of the mean loss over the whole global batch, at
    any world size. If there are too few samples to go round, a micro-batch repeats a sample with a
    weight of zero.

    Args:
        size: The number of samples in the step, over all ranks.
        parts: This rank's micro-batches, each paired with its weight.

    Attributes:
        size: The number of samples in the step, over all ranks. It may be less than
            `global_batch_size` in an epoch's last step, unless the Loader has `drop_last`.

    Example:
        ```python
        loader = laststep.torch.Loader(dataset, batch_size=16, global_batch_size=48)
        job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer, data=loader))
        for global_batch in loader:
            optimizer.zero_grad()
            for batch, weight in global_batch.accumulate(model):
                (weight * mean_loss(batch)).backward()
            optimizer.step()
            job.advance()
        job.finish()
        ```
    """

    def __init__(self, size: int, parts: Iterable[tuple[Any, float]]) -> None:
        self.size = size
        self._parts = [(batch, weight) for batch, weight in parts]

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        """Returns an iterator over pairs of a micro-batch and the weight for its mean loss."""
        return iter(self._parts)

    def __len__(self) -> int:
        """Returns the number of micro-batches in the step, which is the same on all ranks."""
        return len(self._parts)

    def accumulate(self, model: Any) -> Iterator[tuple[Any, float]]:
        """Iterates over the micro-batches, and has DDP exchange gradients only for the last.

        Args:
            model: The model that is being trained. If it has a `no_sync` method, as a DDP wrapper
                does, all micro-batches but the last run inside `model.no_sync()`.

        Yields:
            Pairs of a micro-batch and the weight for its mean loss.
        """
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield from self._parts[:-1]
        yield self._parts[-1]
