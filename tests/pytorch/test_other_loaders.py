"""Loaders of other libraries resume exactly or are refused, as are loaders that a State lacks."""

import itertools
import random

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from laststep.errors import UsageError
from laststep.torch import Loader, State
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed
from tests.pytorch.test_loader_streams import Buffered, Listed

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
ROWS = range(8)


def stateful(dataset=ROWS, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 2, **options)


def own_sampler(ranks=1, **options):
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return stateful(sampler=StatefulDistributedSampler(ROWS, ranks, 0), **options)


def three_epochs(join, make):
    torch.manual_seed(0)
    loader, progress, seen = make(), {"epoch": 0}, []
    job = join(data=loader, progress=progress, seen=seen)
    for epoch in range(progress["epoch"], 3):
        progress["epoch"] = epoch
        getattr(loader.sampler, "set_epoch", id)(progress["epoch"])
        for batch in loader:
            seen.append((batch.tolist(), torch.rand(()).item()))
            job.advance()
    return seen


@pytest.mark.parametrize(
    "make",
    [
        lambda: stateful(shuffle=True),
        lambda: stateful(sampler=DistributedSampler(ROWS, 1, 0)),
        own_sampler,
        lambda: stateful(Listed(ROWS)),
    ],
)
def test_a_stateful_data_loader_resumes_exactly(tmp_path, caplog, make):
    calm, resumed = calm_and_resumed(tmp_path, three_epochs, make, at=(1, 4, 6))
    assert sorted(each for batch, _ in calm for each in batch) == sorted([*ROWS] * 3)
    assert resumed == dict.fromkeys((1, 4, 6), calm)
    assert "not exact" not in caplog.text


def weighted(**options):
    return stateful(sampler=WeightedRandomSampler([1] * 8, 8, **options))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (weighted, "sampler draws its order from the global generators"),
        (lambda: weighted(generator=torch.Generator()), "a generator or a count"),
        (lambda: stateful(Buffered()), "such as a shuffle buffer"),
    ],
)
def test_a_stateful_data_loader_whose_state_is_not_whole_is_refused(tmp_path, make, message):
    with pytest.raises(UsageError, match=f"{message}.*laststep.torch.Loader"):
        Attempt(tmp_path).run(three_epochs, make)


def with_workers(folder):
    def make():
        return stateful(num_workers=1, collate_fn=lambda rows: random.random())

    with pytest.raises(UsageError, match="draws random numbers from generators"):
        Attempt(folder).run(three_epochs, make)
    loaders = {
        "shuffled": lambda: stateful(num_workers=1, shuffle=True),
        "distributed": lambda: own_sampler(num_workers=1),
    }
    for name, plain in loaders.items():
        calm, resumed = calm_and_resumed(folder / name, three_epochs, plain, at=(4, 6))
        assert resumed[4] == resumed[6] == calm

    def persistent():
        return DataLoader(ROWS, 2, num_workers=1, persistent_workers=True)

    assert Attempt(folder).run(one_step, persistent, lambda loader: next(iter(loader)))[0] == 1
    with pytest.raises(UsageError, match="not in the State"):
        Attempt(folder).run(one_step, persistent, keep_open)


def test_loaders_with_workers_are_refused_only_if_a_resume_would_differ(tmp_path):
    run_ranks(1, with_workers, tmp_path)


def test_a_stateful_data_loader_refuses_another_size_and_reports_another_order(tmp_path, caplog):
    def seeded(seed):
        return lambda: stateful(sampler=DistributedSampler(ROWS, 1, 0, seed=seed))

    Attempt(tmp_path, saves=[1]).run(three_epochs, seeded(0))
    with pytest.raises(ValueError, match="one of 1 parts of the data, and there are 2 now"):
        Attempt(tmp_path, 1).run(three_epochs, lambda: own_sampler(2))
    Attempt(tmp_path, 1).run(three_epochs, seeded(5))
    assert "its sampler gives another order" in caplog.text


@pytest.fixture
def accelerator():
    import accelerate

    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def accumulating(join, accelerator, kind):
    torch.manual_seed(0)
    accelerator.step, model = 0, torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader, progress = kind(torch.arange(10.0)[:, None], 1), {"epoch": 0}
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    items = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}
    job = join(**items, data=loader) if kind is Loader else join([loader], **items)
    for epoch in range(progress["epoch"], 3):
        progress["epoch"] = epoch
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                job.advance()
    return job.step, model.weight.item(), scheduler.get_last_lr()


def test_a_prepared_loader_accumulates_as_accelerates_own_does(tmp_path, accelerator):
    calm, resumed = calm_and_resumed(tmp_path, accumulating, accelerator, Loader, at=(3, 4))
    assert calm[0] == 9
    assert resumed[3] == resumed[4] == calm
    assert calm == Attempt(tmp_path).run(accumulating, accelerator, DataLoader)


def test_accelerates_own_loader_is_refused_in_a_state_and_outside_it(tmp_path, accelerator):
    with pytest.raises(TypeError, match=r"loader of Accelerate.*accelerator\.prepare"):
        State(data=accelerator.prepare(DataLoader(ROWS)))
    with pytest.raises(UsageError, match="feeds the steps and is not in the State"):
        Attempt(tmp_path).run(one_step, lambda: accelerator.prepare(DataLoader(ROWS)), keep_open)


def one_step(join, make, use, saved=lambda loader: {}):
    loader = make()
    job = join(progress={}, **saved(loader))
    held = use(loader)
    job.advance()
    return job.step, held


def keep_open(loader):
    return next(batches := iter(loader)), batches


def run_through(loader):
    return list(batches := iter(loader)), batches


LOADERS = [lambda: Loader(ROWS, 2), lambda: DataLoader(ROWS, 2), stateful]


@pytest.mark.parametrize("make", LOADERS)
def test_a_loader_that_feeds_the_steps_must_be_in_the_state(tmp_path, make):
    with pytest.raises(UsageError, match=r"not in the State.*state\.exclude"):
        Attempt(tmp_path).run(one_step, make, keep_open)
    excluded = Attempt(tmp_path).run(one_step, make, keep_open, lambda it: {"exclude": [it]})
    assert excluded[0] == 1


@pytest.mark.parametrize("make", LOADERS)
@pytest.mark.parametrize("use", [run_through, lambda loader: list(itertools.islice(loader, 1))])
def test_a_loader_that_is_run_through_or_looked_at_may_stay_outside(tmp_path, make, use):
    assert Attempt(tmp_path).run(one_step, make, use)[0] == 1


def test_a_data_loader_whose_dataset_is_in_the_state_may_stay_outside(tmp_path):
    def make():
        return DataLoader(Buffered(), 2)

    assert Attempt(tmp_path).run(one_step, make, keep_open, lambda it: {"rows": it.dataset})[0] == 1
