"""Tests which rank is named as a straggler, and how steadily."""

import pytest

from laststep_common.protocol.messages import Measures, Work
from laststep_operator.api.status import Straggler
from laststep_operator.plan.status.stragglers import judge
from tests.operator.plan.world import World


def ranks(*seconds, step=None):
    step = step or max(seconds) * 1.1
    return [Work(rank, each, each * 0.99, step) for rank, each in enumerate(seconds)]


@pytest.mark.parametrize(
    ("work", "named", "verdict"),
    [
        pytest.param(ranks(1, 1.02, 0.97, 1.08), None, None, id="calm"),
        pytest.param(ranks(1, 1, 1.3, 1), None, (2, 30), id="one of four"),
        pytest.param(ranks(1.3, 1), None, (0, 30), id="one of two"),
        pytest.param(ranks(1, 1, 1.3, 1.4), None, (3, 40), id="a slow node"),
        pytest.param(ranks(1, 1, 1, 0.5), None, None, id="a fast rank"),
        pytest.param(ranks(1.3), None, None, id="alone"),
        pytest.param(ranks(1, 1, 1.3, step=20), None, None, id="the network takes the time"),
        pytest.param(ranks(0.001, 0.001, 0.002), None, None, id="a millisecond"),
        pytest.param([*ranks(1, 1, 1), Work(3, 2, 1, 2.1)], None, None, id="now and then"),
        pytest.param([*ranks(1, 1, 1), Work(3, 2, 2, 2.1)], None, None, id="a newer report"),
        pytest.param(ranks(1, 1, 1.37, 1), (2, 30), (2, 30), id="noise is not restated"),
        pytest.param(ranks(1, 1, 1.6, 1), (2, 30), (2, 60), id="worse"),
        pytest.param(ranks(1, 1, 1.07, 1), (2, 12), (2, 12), id="near the line"),
        pytest.param(ranks(1, 1, 1.03, 1), (2, 30), None, id="recovered"),
        pytest.param(ranks(1, 1, 1.3, 1.35), (2, 30), (2, 30), id="a close second"),
        pytest.param(ranks(1, 1, 1.3, 1.5), (2, 30), (3, 50), id="overtaken"),
        pytest.param(ranks(1, 1), (2, 30), (2, 30), id="its sidecar restarts"),
    ],
)
def test_only_a_steadily_slow_rank_is_named(work, named, verdict):
    assert judge(work, named) == verdict


def report(world, work):
    for worker in range(2):
        world.report(worker, measures=Measures(work=tuple(work[2 * worker : 2 * worker + 2])))
    world.settle()


def test_the_status_and_one_event_name_the_straggler_until_the_attempt_ends():
    world = World(workers=2, ranksPerWorker=2).start()
    report(world, ranks(1, 1, 1, 1.3))
    node = world.pod(1).node
    assert world.status.straggler == Straggler(rank=3, worker=1, node=node, slower_percent=30)
    report(world, ranks(1, 1, 1, 2))
    (event,) = (event for event in world.events.values() if event.reason == "Straggler")
    assert event.message.startswith(f"Rank 3 of worker 1 on {node} holds the others back")
    world.fail()
    assert (world.status.phase, world.status.straggler) == ("Restarting", None)


@pytest.mark.parametrize(
    "nonsense", [Work(99, 2, 2, 2), Work(0, 2, 2, 2), Work(3, 1e300, 1e300, 1e300), Work(3, 0, 0)]
)
def test_nonsense_in_the_store_names_nobody(nonsense):
    world = World(workers=2, ranksPerWorker=2).start()
    report(world, [*ranks(1, 1, 1, step=2), nonsense])
    assert world.status.straggler is None
