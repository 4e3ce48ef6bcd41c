"""A Loader shares out the order of a sampler or a batch sampler, and resumes it exactly."""

import itertools

import pytest
import torch
from torch.utils.data import DistributedSampler, WeightedRandomSampler

from laststep.errors import UsageError
from laststep.torch import Loader
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed
from tests.pytorch.test_tracked_loader import Buckets, Rotating

ROWS = range(10)
ORDERS = {
    "weighted": lambda: {
        "batch_size": 2,
        "sampler": WeightedRandomSampler(range(1, 11), 10, False),
    },
    "own generator": lambda: {
        "batch_size": 2,
        "sampler": WeightedRandomSampler([1] * 10, 10, False, torch.Generator()),
    },
    "distributed": lambda: {"batch_size": 2, "sampler": DistributedSampler(ROWS, 1, 0)},
    "counting its epochs": lambda: {"batch_size": 2, "sampler": Rotating()},
    "batches": lambda: {"batch_sampler": Buckets()},
}


def epochs(join, options):
    loader, seen = Loader(ROWS, **options()), [[], [], []]
    job = join(data=loader, seen=seen)
    for epoch in range(loader.epoch, 3):
        for batch in loader:
            seen[epoch] += batch.tolist()
            job.advance()
    return seen


@pytest.mark.parametrize("order", ORDERS)
def test_each_epoch_has_a_new_order_and_resumes_exactly(tmp_path, order):
    calm, resumed = calm_and_resumed(tmp_path, epochs, ORDERS[order], at=(5, 12))
    assert [sorted(each) for each in calm] == [[*ROWS]] * 3
    assert len(set(map(tuple, calm))) == 3
    assert resumed == dict.fromkeys((5, 12), calm)


def test_another_order_in_the_middle_of_an_epoch_is_refused(tmp_path):
    Attempt(tmp_path, saves=[1]).run(epochs, ORDERS["weighted"])
    with pytest.raises(ValueError, match="sampler's checksum was"):
        Attempt(tmp_path, 1).run(epochs, ORDERS["distributed"])


def test_an_endless_sampler_is_refused():
    class Endless:
        def __iter__(self):
            return itertools.repeat(0)

    with pytest.raises(ValueError, match="the sampler does not end"):
        len(Loader(ROWS, 2, sampler=Endless()))


def split_by_rank():
    return {"batch_size": 2, "sampler": DistributedSampler(ROWS)}


def on_two_ranks(folder):
    orders = {"weighted": ORDERS["weighted"], "split": split_by_rank}
    seen = {name: Attempt(folder / name, saves=[1]).run(epochs, orders[name]) for name in orders}
    own = [*ROWS][torch.distributed.get_rank() :: 2]
    presharded = Attempt(folder).run(epochs, lambda: {"batch_sampler": [own], "presharded": True})
    assert presharded == [own] * 3
    try:
        Attempt(folder).run(epochs, lambda: {"batch_sampler": [own]})
    except UsageError as error:
        return seen, str(error)
    return seen, ""


@pytest.mark.slow
def test_ranks_share_one_order_and_only_that_can_change_its_size(tmp_path):
    (first, refusal), (second, other_refusal) = run_ranks(2, on_two_ranks, tmp_path)
    for name in first:
        assert sorted(first[name][1] + second[name][1]) == [*ROWS]
    assert "Pass presharded=True" in refusal + other_refusal

    alone = Attempt(tmp_path / "weighted", 1).run(epochs, ORDERS["weighted"])
    assert sorted(alone[0] + second["weighted"][0][:2]) == [*ROWS]
    with pytest.raises(ValueError, match="number of ranks was 2"):
        Attempt(tmp_path / "split", 1).run(epochs, ORDERS["distributed"])
