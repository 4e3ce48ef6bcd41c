"""Saves and restores what counts a Loader's batches: `enumerate`, `islice` and `zip(range(n))`.

A script that resumes in the middle of an epoch builds these counters anew, so they would count from
the start: a fractional epoch would jump back, and a cap on an epoch's steps would allow too many.
An iterator has no reference to what wraps it, so the counters are found on the heap.
"""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from laststep import _heap
from laststep.torch._introspection import script
from laststep.torch._introspection.iterators import (
    CHAIN_TYPES,
    RANGE_ITERATOR,
    WRAPPER_TYPES,
    inputs_of,
    read_counter,
    wrapper_chain,
    write_counter,
)

_MAX_INSPECTIONS = 64
# A generator that runs through all epochs is old, and would take a search of the heap in each.
_found_generators: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class _Counter:
    """A description of one `enumerate`, `islice` or `range` that counts a Loader's batches.

    It holds no reference to the counter, which would keep the Loader's iterator alive.
    """

    kind: str
    identity: int
    """The counter's `id`."""
    first: int
    """The counter's value at the epoch's start. A range's value is minus its remaining items."""
    limit: int | None
    direct: bool
    """Whether the counter counts exactly the Loader's batches, with no Python code in between."""
    outer: bool
    """Whether the script's own loop uses the counter, and not a generator in between."""


@dataclass(frozen=True)
class HeapSearch:
    """The iterators, such as `enumerate` and `zip`, that wrap a Loader in one loop of the script.

    Finding them takes a slow search of all live objects, so the result is kept for later epochs.
    """

    wrappers: frozenset[int]
    """The `id` of each `zip`, `enumerate` or similar iterator that wraps the Loader."""
    lasting: frozenset[int]
    """The `id` of each iterator that wraps a generator which runs through several epochs."""
    length: int
    """How many iterators between the Loader and the script's loop are new in each epoch."""
    counters: dict[int, _Counter]
    """Each `enumerate`, `islice` or `range` around the Loader that outlives an epoch, by `id`."""


class ScriptLoop:
    """Tracks the script's `for` loop over one `iter(loader)`, so that a resume can continue it.

    It saves and restores the count of any `enumerate`, `islice` or `range` with which that loop
    counts the batches.
    """

    def __init__(self, known: dict[Any, HeapSearch]) -> None:
        self._to_restore: list[list[Any]] = []
        """The saved state of each `enumerate`, `islice` or `range` that is yet to be restored."""
        self._inspections = 0
        self._known = known
        """The iterators that earlier epochs found around the Loader, by the place in the script."""
        self._counters: dict[int, _Counter] = {}
        self._places: set[Any] = set()
        self._started_at = {(id(f), f.f_lineno): script.asks_for_item(f) for f in script.stack()}
        """For each frame and line that led to `iter()`, whether a `for` was waiting there."""
        self.statement: script.ForStatement | None = None
        """The `for` statement that draws the batches, once it has been found."""
        self.owns_iterator = False
        """Whether only the `for` statement holds the iterator, so leaving it ends the epoch."""
        self.cycles = False
        """Whether `itertools.cycle` wraps the Loader."""

    def expect(self, saved: Mapping[str, Any] | None) -> None:
        """Takes from a checkpoint the counts of the `enumerate`, `islice` or `range` in the loop.

        `saved` is an earlier result of `describe`, or `None`. `inspect` writes the counts back once
        it has found those iterators in the resumed script.
        """
        self._to_restore = list(saved["counters"]) if saved else []

    def wants_inspection(self) -> bool:
        """Returns whether to search the stack again for the script's `for` loop over the Loader.

        One search at the first batch may not be enough, since a prefetcher can fetch batches before
        that loop starts. Each call counts towards a limit on the number of searches.
        """
        self._inspections += 1
        return self.statement is None and self._inspections <= _MAX_INSPECTIONS

    @property
    def unrestored(self) -> list[str]:
        """The type name of each `enumerate`, `islice` or `range` that is not yet restored.

        The script counts a Loader's batches with these, and the checkpoint holds their counts.
        """
        return [kind for kind, *_ in self._to_restore]

    def inspect(self, iterator: Callable[[], Any], on_training_thread: bool) -> None:
        """Finds the script's `for` loop over the Loader, and restores any `enumerate` or the like.

        It searches the stack for the `for` statement, and the heap for the iterators that wrap the
        Loader's own, to which `iterator` is a weak reference. Their reference counts show whether a
        variable holds one of them too. If none does, leaving the `for` statement ends the epoch.
        """
        # Another thread's loop only fills a queue.
        frames = script.stack() if on_training_thread else []
        place = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        if place in self._places:
            return
        self._places.add(place)
        loop = next((each for each in frames if _is_for_statement(each)), None)
        between = frames[: frames.index(loop)] if loop else frames
        if not loop and place in self._known and not self._known[place].wrappers:
            return
        chain, direct, outermost = self._chain(place, iterator, between)
        # One reference is the list's, one is the argument, and one is that of the next wrapper.
        shared = [sys.getrefcount(chain[at]) > 3 for at in range(len(chain))]
        if loop:
            self.statement = script.ForStatement(id(loop), loop.f_code, loop.f_lineno)
            lazily = self._started_at.get((id(loop), loop.f_lineno))
            # A class that calls iter() in its __next__ may well call it again.
            restarts = lazily and any(each.f_code.co_name == "__next__" for each in between)
            made_here = (
                lazily is not None and not restarts and not (outermost and shared[outermost])
            )
            self.owns_iterator = made_here or not any(shared)
        # The script gets the iterator of its own DataLoader inside a `map`.
        is_held = shared[0] or (len(chain) > 1 and type(chain[1]) is map and shared[1])
        for at, wrapper in enumerate(chain):
            self.cycles = self.cycles or type(wrapper) is itertools.cycle
            counter = self._adopt(wrapper, chain, at < direct and not is_held, at >= outermost)
            if counter and id(wrapper) in self._known[place].lasting:
                self._known[place].counters[counter.identity] = counter
        self._counters |= self._known[place].counters

    def _chain(
        self, place: Any, iterator: Callable[[], Any], between: list[FrameType]
    ) -> tuple[list[Any], int, int]:
        """Returns the result of `wrapper_chain`: the iterators that wrap the Loader's iterator.

        `place` identifies the code that asks for a batch, and what is found there is remembered.
        Later epochs search only recently created objects, and the whole heap only if that finds
        less.
        """
        if known := self._known.get(place):
            young = _heap.instances(CHAIN_TYPES, 0) + _heap.instances(CHAIN_TYPES, 1)
            found = wrapper_chain(iterator(), between, [*young, *_found_generators])
            is_whole = sum(id(each) not in known.lasting for each in found[0]) == known.length
            if is_whole and _outliving(found[0], known) <= known.lasting:
                return found
        found = wrapper_chain(iterator(), between, _heap.instances(CHAIN_TYPES))
        lasting = _outliving(found[0], known) if known else frozenset()
        wrappers = frozenset(id(each) for each in found[0] if type(each) in WRAPPER_TYPES)
        self._known[place] = HeapSearch(wrappers, lasting, len(found[0]) - len(lasting), {})
        _found_generators.update(each for each in found[0] if type(each) is GeneratorType)
        return found

    def _adopt(self, wrapper: Any, chain: list[Any], direct: bool, outer: bool) -> _Counter | None:
        """Starts to track the batch count that `wrapper` keeps, and restores any saved value of it.

        `wrapper` is one of the iterators in `chain`, which wrap the Loader. Only an `enumerate`, an
        `islice` or a `zip` with a `range` keeps a count. If the script now gives it another limit
        or a later start, the saved value is not used. `direct` and `outer` are fields of the
        result.
        """
        counter, slot = wrapper, None
        if type(wrapper) is zip:
            inputs = inputs_of(wrapper)
            counter = next((each for each in inputs if type(each) is RANGE_ITERATOR), None)
            ours = next(at for at, each in enumerate(inputs) if any(each is one for one in chain))
            slot = next((at for at, each in enumerate(inputs[:ours]) if each is counter), None)
        if id(counter) in self._counters or (reading := read_counter(counter)) is None:
            return None
        kind, first, limit = reading
        first -= slot is not None  # zip has already taken this batch's number
        saved = next((each for each in self._to_restore if each[0] == kind), None)
        if saved:
            self._to_restore.remove(saved)
            _, was_first, was_limit, value = saved
            # Otherwise the script has allowed for the resume itself, as by `start=job.step`.
            if limit == was_limit and first <= was_first:
                if value is None or (kind == "islice" and limit is not None and value >= limit):
                    self._to_restore.append(saved)
                else:
                    write_counter(wrapper, counter, slot, value)
                    first = was_first
            else:
                direct = False
        self._counters[id(counter)] = _Counter(kind, id(counter), first, limit, direct, outer)
        return self._counters[id(counter)]

    def describe(self, batches: int) -> dict[str, Any]:
        """Returns the state of the script's `for` loop over the Loader, for a checkpoint.

        `batches` is the number of the epoch's batches that were trained on. The result has the
        counts of `enumerate` and the like (`counters`), whether the loop will stop before its next
        batch (`ends`), and whether the script is inside the loop now (`in_its_loop`).
        """
        counters = list(self._counters.values())
        values = {each.identity: each.first + batches for each in counters if each.direct}
        if wanted := {each.identity for each in counters if not each.direct}:
            for each in _heap.instances([enumerate, itertools.islice, zip]):
                if id(each) in wanted or type(each) is zip:
                    for one in inputs_of(each) if type(each) is zip else [each]:
                        if id(one) in wanted and (reading := read_counter(one)):
                            values[id(one)] = reading[1]
        running = self.statement is not None and self.statement.running_in() is not None
        rows = [
            [each.kind, each.first, each.limit, values.get(each.identity)]
            for each in counters
            if each.identity in values or (running and each.outer)
        ]
        capped = any(
            (each.direct or self.owns_iterator) and _is_spent(each, values.get(each.identity))
            for each in counters
        )
        breaks = self.owns_iterator and self.statement and self.statement.is_about_to_break()
        return {
            "counters": rows + self._to_restore,
            "ends": bool(capped or breaks),
            "in_its_loop": running and self.owns_iterator,
        }


def _outliving(chain: list[Any], known: HeapSearch) -> frozenset[int]:
    """Returns the `id`s of the iterators around a Loader that last from one epoch to the next.

    An example is an `enumerate` around a generator that loops over the Loader forever. `chain` has
    the iterators around the Loader now, innermost first, and `known` has an earlier epoch's.
    """
    is_old = [type(each) is GeneratorType and each in _found_generators for each in chain]
    outer = chain[is_old.index(True) :] if any(is_old) else []
    return known.wrappers.intersection(map(id, outer))


def _is_for_statement(frame: FrameType) -> bool:
    """Returns whether a `for` statement outside any generator is waiting for an item in `frame`."""
    return not script.is_generator(frame) and script.asks_for_item(frame)


def _is_spent(counter: _Counter, value: int | None) -> bool:
    """Returns whether an `islice` or `range` has no items left when its count is `value`."""
    return value is not None and value == (0 if counter.kind == "range" else counter.limit)
