"""Breaks one rule of the source at a time, and searches for a seed that detects the break.

The package `rules` lists the mutations.
"""

import contextlib
import functools
import importlib
import inspect
import json
import types
from dataclasses import dataclass, field
from pathlib import Path

from tests.simulation.rescue_faults import EVERY_FAULT
from tests.simulation.world import simulate

SEEDS = Path(__file__).with_name("seeds.json")
"""This file holds the seed that last caught each mutation, where the next search begins."""
SEEDS_SEARCHED = 3000
PLAIN = {"peer_copies": False, "storage": "quick"}
"""Most rules are tested on jobs that keep no copies in memory, which are quicker to simulate."""


def remembered_seeds():
    """Returns the seed that last caught each mutation, by the mutation's name."""
    return json.loads(SEEDS.read_text())


@dataclass(frozen=True)
class Mutation:
    """A deliberate bug, made by replacing the text `old` with `new` in a module."""

    name: str
    module: str
    old: str
    new: str
    faults: str
    """The kinds of fault that are likely to expose the bug, separated by spaces."""
    caught_by: str
    """The names of the checkers that may report the bug, separated by spaces."""
    job: dict = field(default_factory=dict)
    """The fields of the `Scenario` that are likely to expose the bug, where not as in `PLAIN`."""

    @contextlib.contextmanager
    def applied(self):
        """Swaps the code inside the module's functions, so that every importer sees the change."""
        module = importlib.import_module(self.module)
        source = inspect.getsource(module)
        if (count := source.count(self.old)) != 1:
            raise LookupError(f"{self.module} has {self.old!r} {count} times, rather than once")
        changed = compile(source.replace(self.old, self.new), module.__file__, "exec")
        codes = {code.co_qualname: code for code in _codes_in(changed)}
        originals = {f: f.__code__ for f in _functions_in(module, module.__file__)}
        try:
            for function, code in originals.items():
                function.__code__ = codes[code.co_qualname]
            yield
        finally:
            for function, code in originals.items():
                function.__code__ = code

    def find_failing_run(self, first):
        """Returns the first run that fails as expected with the mutation and passes without it.

        The search begins at the seed `first`, and returns None if it finds no such run.
        """
        faults, seeds = self.faults.split(), range(first, first + SEEDS_SEARCHED)
        assert set(faults) <= set(EVERY_FAULT)
        run = functools.partial(simulate, faults=faults, **PLAIN | self.job)
        with self.applied():
            results = (run(seed) for seed in seeds)
            caught = next((r for r in results if self._is_expected(r.violation)), None)
        if caught and run(caught.seed).violation:
            return self.find_failing_run(caught.seed + 1)
        return caught

    def _is_expected(self, violation):
        return violation is not None and violation.checker in self.caught_by.split()


def _codes_in(code):
    """Yields every code object that is nested in `code`."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _codes_in(constant)


def _functions_in(owner, file):
    """Yields the functions, methods and property getters of `owner` that `file` defines."""
    for member in vars(owner).values():
        if isinstance(member, type) and inspect.ismodule(owner):
            yield from _functions_in(member, file)
            continue
        function = member.fget if isinstance(member, property) else member
        function = getattr(function, "__func__", function)  # a static or a class method
        if inspect.isfunction(function) and function.__code__.co_filename == file:
            yield function
