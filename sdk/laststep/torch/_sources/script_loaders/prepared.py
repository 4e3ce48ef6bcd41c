"""Saves and restores what Accelerate's wrapper adds to a DataLoader."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from laststep.torch._introspection.heap import is_a
from laststep.torch._sources.script_loaders.parts import samplers_of


class Prepared:
    """The count of epochs and the sampler's seed of a loader from `accelerator.prepare()`.

    For any other loader, its methods do nothing.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader if is_a(loader, "DataLoaderAdapter") else None
        samplers = samplers_of(loader.base_dataloader) if self._loader is not None else []
        self._seeded = [each for each in samplers if is_a(each, "SeedableRandomSampler")]

    def describe(self) -> dict[str, Any]:
        """Returns the number that the wrapper gives to `set_epoch`, and its sampler's seed."""
        if self._loader is None:
            return {}
        # In a script that sets no seed, the sampler's differs at every start.
        seeds = [each.initial_seed for each in self._seeded]
        return {"iteration": self._loader.iteration, "seeds": seeds}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Sets the values in `saved`, a result of `describe`."""
        if self._loader is not None and saved:
            self._loader.iteration = saved["iteration"]
            for sampler, seed in zip(self._seeded, saved["seeds"], strict=False):
                sampler.initial_seed = seed

    @contextlib.contextmanager
    def not_synchronizing(self) -> Iterator[None]:
        """Keeps the wrapper from copying rank 0's random states, as it does at an epoch's start."""
        attributes = vars(self._loader) if self._loader is not None else {}
        kinds, attributes["rng_types"] = attributes.get("rng_types"), None
        try:
            yield
        finally:
            attributes["rng_types"] = kinds

    def count_empty_epoch(self) -> None:
        """Counts a resumed epoch that had no batch left, which the wrapper does not count."""
        if self._loader is not None:
            self._loader.iteration += 1
