"""Gives a forked rank the global random number generators that a new process would have.

A generator that an import has seeded keeps its state. Every other is seeded afresh, since the ranks
would otherwise all draw the same numbers.
"""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any


class GlobalSeeds:
    """Tracks which global generators of `random`, NumPy and PyTorch the imports have seeded."""

    def __init__(self) -> None:
        self._seeded_random_state: tuple[Any, ...] | None = None
        self._torch_default_seed: int | None = None

    @contextlib.contextmanager
    def watch_imports(self) -> Iterator[None]:
        """Notes whether the imports in the `with` block call `random.seed`.

        It also notes PyTorch's initial seed, so that `reseed` can tell whether an import changed
        it.
        """
        seed, seeded = random.seed, False

        def record_seed(a: Any = None, version: int = 2) -> None:
            nonlocal seeded
            seeded = a is not None
            seed(a, version)

        random.seed = record_seed
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            random.seed = seed
            sys.meta_path.remove(self)
        self._seeded_random_state = random.getstate() if seeded else None

    def find_spec(self, *_: object, **__: object) -> None:
        """Notes the seed that PyTorch starts with, before any other module can change it.

        This object is on `sys.meta_path` only so that Python calls this method in the middle of
        `import torch`. It never finds a module.
        """
        if self._torch_default_seed is None and (generator := _torch_generator()):
            self._torch_default_seed = generator.initial_seed()

    def reseed(self) -> None:
        """Seeds afresh, in a forked rank, each global generator that no import has seeded."""
        if self._seeded_random_state:  # Python itself reseeds it in a fork
            random.setstate(self._seeded_random_state)
        if numpy := sys.modules.get("numpy.random"):
            bits = numpy.mtrand._rand._bit_generator
            if bits._seed_seq is not None:  # `seed(n)` drops it
                numpy.seed()
        generator = _torch_generator()
        if generator and generator.initial_seed() == self._torch_default_seed:
            generator.seed()


def _torch_generator() -> Any:
    """Returns PyTorch's default CPU generator, or `None` if PyTorch has not been imported."""
    return getattr(sys.modules.get("torch._C"), "default_generator", None)
