"""The Trainer on several ranks. This file is also the program that forks them."""

import dataclasses
import errno
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from laststep import Checkpoint, UsageError
from tests.frameworks import trainer_ranks
from tests.frameworks.test_transformers_changes import AddsGroup, FreezesAtFirst, frozen_body
from tests.frameworks.trainers import (
    SEEN,
    ShuffledStream,
    Small,
    Stream,
    build,
    masking,
    passages,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    return trainer_ranks.run(__name__, tmp_path_factory.mktemp("ranks"))


def masks_and_streams_resume_exactly(train):
    options = {"model": Small, "collator": masking(), "max_steps": 5}
    train.check_resumes(data=passages(18), ddp_find_unused_parameters=False, **options)
    train.check_resumes(data=ShuffledStream, gradient_accumulation_steps=1, **options)
    for dispatches, data in [(True, passages(15)), (False, Stream)]:
        config = {"dispatch_batches": dispatches}
        train.check_resumes(data=data, accelerator_config=config, **options)


class Normalized(Small):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.BatchNorm1d(4)


def each_rank_keeps_its_own_buffers(train):
    train.check_resumes([2], model=Normalized, ddp_broadcast_buffers=False)


def a_layer_may_be_unfrozen_only_if_ddp_knows_it(train):
    train.check_resumes([1, 3], model=Small, callbacks=[FreezesAtFirst])
    with pytest.raises(UsageError, match=r"frozen before trainer\.train.*on_train_begin"):
        train(build(train.folder, model=frozen_body, callbacks=[AddsGroup]))


def a_failure_that_may_be_between_collectives_is_raised(train):
    class Gathering(transformers.Trainer):
        def save_model(self, *args, **kwargs):
            super().save_model(*args, **kwargs)

    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "no space"))
    with mock.patch("torch.save", full), mock.patch("concurrent.futures.Future.result") as result:
        assert train(build(train.folder, model=Small, max_steps=2)).step == 2
        assert result.call_count == 3
        with pytest.raises(OSError, match="no space"):
            train(build(train.folder, model=Small, kind=Gathering))


def a_model_with_tensor_parallelism_is_refused(train):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    def model():
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        return parallelize_module(Small(), mesh, {"head": ColwiseParallel()})

    with pytest.raises(UsageError, match=r"sharded before the Trainer.*set fsdp"):
        train(build(train.folder, model=model))


def a_resize_goes_on_with_the_next_sample(train):
    """Runs on two ranks, and then on three."""
    rows = [each["input_ids"].tolist() for each in passages(26)]

    class Rows(Stream):
        def __iter__(self):
            return iter(passages(26))

    for name, data in {"indexed": passages(26), "stream": Rows}.items():
        options = {"model": Small, "data": data, "gradient_accumulation_steps": 1, "max_steps": 7}
        link, seen = train.folder.parent / name, train.folder.parent / f"{name}.seen"
        if dist.get_world_size() == 2:
            save = train(build(train.folder, **options)).saves[1]
            first = gathered(SEEN[:2])
            if dist.get_rank() == 0:
                link.symlink_to(save.directory)
                torch.save(first, seen)
        else:
            save = Checkpoint(link, str(link), 2, "periodic", world_size=2)
            train(build(train.folder, **options), dataclasses.replace(save, rank=dist.get_rank()))
            assert sorted(torch.load(seen) + gathered(SEEN[:3])) == sorted(rows)


def gathered(batches):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, batches)
    return [row for each in everyone for batch in each for row in batch]


SCENARIOS = {
    masks_and_streams_resume_exactly: [2],
    each_rank_keeps_its_own_buffers: [2],
    a_layer_may_be_unfrozen_only_if_ddp_knows_it: [2],
    a_failure_that_may_be_between_collectives_is_raised: [2],
    a_model_with_tensor_parallelism_is_refused: [2],
    a_resize_goes_on_with_the_next_sample: [2, 3],
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_scenario_passes_on_all_its_ranks(errors, scenario):
    results = errors(scenario.__name__)
    assert results == ["passed"] * sum(SCENARIOS[scenario]), "\n".join(results)


if __name__ == "__main__":
    trainer_ranks.main(SCENARIOS)
