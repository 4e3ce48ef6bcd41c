"""One global batch at any world size."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from laststep.batching import accumulation_steps, micro_batches
from laststep.torch import Loader
from tests.pytorch.ranks import run_ranks


def test_micro_batches_cover_a_step_once_in_equal_numbers_on_all_ranks():
    for samples, largest, world_size in itertools.product(range(1, 30), (1, 2, 5), (1, 2, 3, 7)):
        ranks = [micro_batches(samples, largest, rank, world_size) for rank in range(world_size)]
        batches = list(itertools.chain(*ranks))
        assert {len(each) for each in ranks} == {-(-samples // (largest * world_size))}
        assert all(1 <= len(each.positions) <= largest for each in batches)
        counted = [(at, b.weight / len(b.positions)) for b in batches for at in b.positions]
        assert sorted(each for each in counted if each[1]) == [
            (at, pytest.approx(world_size / samples)) for at in range(samples)
        ]


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(53))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("dataset", "shuffle"), [(range(53), True), (Counting(), False)])
def test_each_step_takes_the_same_samples_as_the_job_shrinks_and_grows(
    monkeypatch, dataset, shuffle, drop_last
):
    def steps(legs):
        taken, position = [], None
        for world_size, count in legs:
            monkeypatch.setenv("WORLD_SIZE", str(world_size))
            ranks = []
            for rank in range(world_size):
                monkeypatch.setenv("RANK", str(rank))
                loader = Loader(dataset, 2, shuffle, drop_last=drop_last, global_batch_size=10)
                if position:
                    loader.load_state_dict(position)
                ranks.append(list(itertools.islice(loader, count)))
            position = loader.state_dict()
            for step in zip(*ranks, strict=True):
                parts = itertools.chain(*step)
                taken.append(sorted(i for x, weight in parts if weight for i in x.tolist()))
                assert {each.size for each in step} == {len(taken[-1])}
        return taken

    calm = steps([(1, None)])
    assert steps([(4, 1), (1, 1), (3, 2), (7, None)]) == calm
    assert [len(step) for step in calm] == [10] * 5 + ([] if drop_last else [3])
    assert len(set(itertools.chain(*calm))) == (50 if drop_last else 53)


def gradients(layout):
    """Returns the gradients of each step, and how often DDP has exchanged them."""
    torch.manual_seed(0)
    model = bare = nn.Linear(3, 1, dtype=torch.float64)
    data, exchanges, found = torch.randn(24, 3, dtype=torch.float64), [], []
    if layout == "ddp":
        model = DistributedDataParallel(bare)
        model.register_comm_hook(None, lambda _, bucket: exchange(exchanges, bucket))
    elif layout == "fsdp":
        fully_shard(bare, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    for step in Loader(data, 2 if layout else 11, global_batch_size=11):
        model.zero_grad()
        for x, weight in step.accumulate(model):
            (weight * model(x).square().mean()).backward()
        gradient = bare.weight.grad
        found.append(gradient.full_tensor() if layout == "fsdp" else gradient.clone())
    return found, len(exchanges)


def exchange(exchanges, bucket):
    exchanges.append(bucket.index())
    return allreduce_hook(None, bucket)


def gradients_of_both():
    return gradients("ddp"), gradients("fsdp")


def test_the_gradient_is_that_of_the_whole_batch_even_if_ranks_cannot_share_it_evenly():
    whole, _ = gradients(None)
    for (ddp, exchanges), (fsdp, _) in run_ranks(3, gradients_of_both):
        torch.testing.assert_close([ddp, fsdp], [whole, whole], rtol=1e-12, atol=1e-12)
        assert exchanges == len(whole) == 3


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(9), {"global_batch_size": 0}, "global_batch_size must be a positive integer"),
        (range(9), {"global_batch_size": 4.5}, "global_batch_size must be a positive integer"),
        (range(9), {"global_batch_size": 3}, "4 ranks cannot share a global batch of 3"),
        (range(9), {"global_batch_size": 10, "drop_last": True}, "gives no batch of 10"),
        (Counting(), {"global_batch_size": 8, "presharded": True}, "presharded stream"),
    ],
)
def test_an_invalid_global_batch_size_is_refused_with_its_cause(
    monkeypatch, dataset, options, message
):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match=message):
        list(Loader(dataset, 2, **options))


def test_accumulation_steps_keep_the_global_batch_or_name_the_sizes_that_would(monkeypatch):
    assert [accumulation_steps(96, 8, ranks) for ranks in (1, 3, 12)] == [12, 4, 1]
    monkeypatch.setenv("WORLD_SIZE", "5")
    with pytest.raises(ValueError, match=r"5 ranks cannot .* can: 1, 2, 3, 4, 6, 12\. .*allowedW"):
        accumulation_steps(96, 8)
    with pytest.raises(ValueError, match="100 is not a multiple of batch_size 8"):
        accumulation_steps(100, 8)
