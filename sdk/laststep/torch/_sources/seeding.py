"""Seeds the random number generators that a dataset holds, for the loading of one batch."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from laststep.torch._random import derive
from laststep.torch._sources.held_generators import HeldGenerators


class DatasetGenerators:
    """Finds and seeds the random number generators that a dataset and its `collate_fn` hold."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._all = HeldGenerators({"dataset": dataset, "collate": collate}, with_globals=False)

    def found_more(self) -> bool:
        """Returns whether a new search finds more random number generators in the dataset.

        Some datasets create a generator only when they load their first sample.
        """
        before = self._all.capture().keys()
        self._all.search()
        return self._all.capture().keys() != before

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds the dataset's own random number generators for the length of a `with` block."""
        before = self._all.capture()
        fresh = {
            path: _like(kind, state, derive(seed, path)) for path, (kind, state) in before.items()
        }
        states = HeldGenerators(fresh, with_globals=False).capture() if fresh else {}
        self._all.restore({path: states[f"/{path}"] for path in fresh})
        try:
            yield
        finally:
            self._all.restore(before)


def _like(kind: str, state: Any, seed: int) -> Any:
    """Returns a new random number generator that is seeded with `seed`.

    Its class is that of an existing generator, whose `kind` (such as "torch") and `state` are
    given.
    """
    if kind == "torch":
        return torch.Generator().manual_seed(seed)
    if kind == "python":
        return random.Random(seed)
    module = sys.modules["numpy.random"]
    bits = getattr(module, state["bit_generator"])(seed)
    return module.Generator(bits) if kind == "numpy" else module.RandomState(bits)
