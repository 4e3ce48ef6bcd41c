"""What a `Loader` with a `global_batch_size` yields for each step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any


class GlobalBatch:
    """This rank's micro-batches of one step. Iterating gives each with the weight for its loss.

    `size` is the number of samples in the step, over all ranks.
    """

    def __init__(self, size: int, parts: Iterable[tuple[Any, float]]) -> None:
        self.size = size
        self._parts = [(batch, weight) for batch, weight in parts]

    def __iter__(self) -> Iterator[tuple[Any, float]]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def accumulate(self, model: Any) -> Iterator[tuple[Any, float]]:
        """The same, and a DDP `model` exchanges its gradients only in the last pass."""
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield from self._parts[:-1]
        yield self._parts[-1]
