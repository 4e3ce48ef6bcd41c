import itertools

import pytest

from laststep_operator.controller.cache.object_cache import ObjectCache

NAME = ("team", "pod")


def body(version, uid="first"):
    return {
        "metadata": {
            "namespace": "team",
            "name": "pod",
            "uid": uid,
            "resourceVersion": str(version),
        }
    }


def new_cache():
    return ObjectCache(lambda body, _: int(body["metadata"]["resourceVersion"]), lambda *_: None)


@pytest.mark.parametrize(
    ("events", "final"),
    [
        ([("put", body(9)), ("put", body(10)), ("put", body(11))], 11),
        ([("put", body(9)), ("put", body(10)), ("deleted", body(11))], None),
        ([("put", body(9)), ("deleted", body(10)), ("put", body(11, "second"))], 11),
        ([("put", body(9)), ("put", body(10)), ("listed", set(), 11)], None),
        ([("put", body(9)), ("listed", set(), 10), ("put", body(11, "second"))], 11),
    ],
    ids=["changed", "deleted", "recreated", "missing from a list", "created after a list"],
)
def test_events_in_any_order_give_the_same_view(events, final):
    for order in itertools.permutations(events):
        cache = new_cache()
        for method, *arguments in order:
            getattr(cache, method)(*arguments)
        assert cache.get(NAME) == final, order


def test_forgetting_an_object_keeps_its_successor():
    cache = new_cache()
    cache.put(body(5, "second"))
    cache.forget(NAME, "first")
    assert cache.get(NAME) == 5
    cache.forget(NAME, "second")
    cache.put(body(5, "second"))
    assert cache.get(NAME) is None


def test_an_unreadable_object_is_known_to_exist():
    cache = ObjectCache(lambda body, _: body["spec"], lambda *_: None)
    cache.put(body(1))
    assert (cache.entry(NAME).uid, list(cache)) == ("first", [])
