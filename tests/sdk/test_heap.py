"""Tests that a search of the heap does no harm to a thread that is building a tuple."""

import abc
import collections
import contextlib
import gc
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from laststep import _heap


class Item:
    pass


@contextlib.contextmanager
def half_built_tuple(item):
    """Holds a thread inside `tuple(generator)`, and yields a function that lets it finish."""
    inside, go_on = threading.Event(), threading.Event()

    def items():
        yield item
        inside.set()
        go_on.wait()

    def finish():
        go_on.set()
        return built.result()

    with ThreadPoolExecutor(1) as pool:
        built = pool.submit(tuple, items())
        inside.wait()
        try:
            yield finish
        finally:
            go_on.set()


@pytest.mark.parametrize(
    "search",
    [lambda item: _heap.instances([object]), lambda item: _heap.referrers([object], item)],
    ids=["instances", "referrers"],
)
def test_a_thread_finishes_its_tuple_while_the_result_of_a_search_is_alive(search):
    item = Item()
    holder = [item]
    with half_built_tuple(item) as finish:
        found = search(item)
        assert finish() == (item,)
    assert any(each is holder for each in found)


@pytest.mark.parametrize("kind", [object, tuple, Item, abc.ABC])
def test_no_python_code_runs_while_a_search_refers_to_a_tuple(kind):
    class Meta(type):
        def __hash__(cls):
            return 0

    class Proxy(metaclass=Meta):
        __class__ = property(lambda self: Item)

    held = [(Proxy(), [])]  # in a list, since tracing copies a frame's variables
    counts = set()

    def note(frame, event, argument):
        if frame.f_code is on_collection.__code__:  # which refers to the tuple itself
            return None
        frame.f_trace_opcodes = True
        counts.add(sys.getrefcount(held[0]))
        return note

    def on_collection(phase, info):
        counts.add(sys.getrefcount(held[0]))

    trace, threshold = sys.gettrace(), gc.get_threshold()
    gc.callbacks.append(on_collection)
    gc.set_threshold(1, 10**6, 10**6)
    sys.settrace(note)
    try:
        _heap.instances([kind])
    finally:
        sys.settrace(trace)
        gc.set_threshold(*threshold)
        gc.callbacks.remove(on_collection)
    usual = sys.getrefcount(held[0])
    assert counts == {usual}


def test_a_search_finds_real_subclasses_and_named_tuples():
    class Base(abc.ABC):  # noqa: B024
        pass

    class Derived(Base):
        pass

    Base.register(Item)
    derived, _registered = Derived(), Item()
    assert _heap.instances([Base]) == [derived]
    named = collections.namedtuple("Named", "value")([])
    assert any(each is named for each in _heap.instances([tuple]))


def test_a_dropped_result_keeps_nothing_alive():
    item = Item()
    reference = weakref.ref(item)
    _heap.instances([object])
    del item
    assert reference() is None


def test_every_search_goes_through_one_module():
    module = Path(_heap.__file__)
    searching = [
        path
        for path in module.parents[1].glob("laststep*/**/*.py")
        if re.search(r"\bget_(objects|referrers)\(", path.read_text())
    ]
    assert searching == [module]
