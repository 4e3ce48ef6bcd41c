"""Gives a forked rank the global generators of a cold one.

One that an import has seeded keeps its state. Every other is seeded afresh, since ranks would
otherwise all draw the same numbers.
"""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any


class GlobalSeeds:
    def __init__(self) -> None:
        self._seeded_random_state: tuple[Any, ...] | None = None
        self._torch_default_seed: int | None = None

    @contextlib.contextmanager
    def watch_imports(self) -> Iterator[None]:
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
        """Finds nothing. It is called within torch's own import, before anyone can seed it."""
        if self._torch_default_seed is None and (generator := _torch_generator()):
            self._torch_default_seed = generator.initial_seed()

    def reseed(self) -> None:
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
    return getattr(sys.modules.get("torch._C"), "default_generator", None)
