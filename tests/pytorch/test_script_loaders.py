"""A script's own data loader in a State gives what it gives without laststep, also if resumed."""

import itertools
import random
import types

import numpy
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)
from tqdm import tqdm, trange

from laststep.errors import UsageError
from laststep.torch import Loader, State
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed
from tests.pytorch.test_loader_habits import endless, one_ahead
from tests.pytorch.test_loader_streams import Buffered, Listed
from tests.pytorch.test_tracked_loader import (
    PERSISTENT,
    WORKERS,
    Augmented,
    Buckets,
    Rotating,
    Stream,
    seed,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("no_difference"),
]
ROWS = range(10)


@pytest.fixture
def no_difference(caplog):
    yield
    assert [each.message for each in caplog.get_records("call") if "exact" in each.message] == []


def without_laststep(**items):
    return types.SimpleNamespace(advance=int, steps=range, step=0)


def epochs(join, make, wrap=enumerate, cap=None, peek=False):
    """The usual loop, with dropout's draws in its steps."""
    seed(0)
    loader, trace = make(), []
    job = join(data=loader, trace=trace)
    example = plain(next(iter(loader))) if peek else None
    for epoch in range(3):
        for part in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
            getattr(part, "set_epoch", id)(epoch)
        for index, batch in wrap(loader):
            trace.append((epoch, index, plain(batch), torch.rand(()).item(), random.random()))
            job.advance()
            if index + 1 == cap:
                break
        trace.append(("end", epoch))
    return trace, example


def plain(batch):
    return repr(batch.tolist() if torch.is_tensor(batch) else batch)


def require_as_without_laststep(folder, script, *arguments, at):
    expected = script(without_laststep, *arguments)
    calm, resumed = calm_and_resumed(folder, script, *arguments, at=at)
    assert calm == expected
    for step in at:
        assert resumed[step] == expected, f"resumed at step {step}"


def own_generator():
    return torch.Generator().manual_seed(3)


def augmented(kind=DataLoader, **options):
    size = {} if "batch_sampler" in options else {"batch_size": 2}
    return kind(Augmented(), collate_fn=list, **size, **options)


def stateful(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def stateful_sampler():
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler(ROWS, 1, 0)


class Pairs(DataLoader):
    """Regroups its batches, so that a resume cannot count them in the DataLoader."""

    def __iter__(self):
        batches = super().__iter__()
        return zip(batches, batches, strict=True)


ORDERS = {
    "shuffled": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": own_generator()},
    "distributed": lambda: {"sampler": DistributedSampler(ROWS, 1, 0)},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(1, 11), 10)},
    "by length": lambda: {"batch_sampler": Buckets()},
    "counting its epochs": lambda: {"sampler": Rotating()},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", [DataLoader, pytest.param(stateful, marks=pytest.mark.slow)])
def test_any_sampler_resumes_exactly(tmp_path, kind, order):
    def make():
        return augmented(kind, **ORDERS[order]())

    require_as_without_laststep(tmp_path, epochs, make, at=(5, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stream(), 2, collate_fn=list),
        lambda: DataLoader(Buffered(), 2),
        lambda: Pairs(Augmented(), 1, True, collate_fn=list),
        lambda: stateful(Listed(ROWS), 2),
        lambda: stateful(Buffered(), 2),
        lambda: stateful(ROWS, 2, sampler=stateful_sampler()),
    ],
)
def test_streams_and_wrappers_resume_exactly(tmp_path, make):
    require_as_without_laststep(tmp_path, epochs, make, at=(5, 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    "habit",
    [
        pytest.param((lambda loader: enumerate(one_ahead(loader)),), id="a prefetcher"),
        pytest.param((lambda loader: enumerate(itertools.islice(loader, 3)),), id="islice"),
        pytest.param((enumerate, 3), id="break"),
        pytest.param((enumerate, None, True), id="a peek"),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: augmented(batch_sampler=Buckets()),
        lambda: DataLoader(Stream(), 2, collate_fn=list),
    ],
    ids=["indexed", "stream"],
)
def test_peeks_caps_and_prefetchers_resume_exactly(tmp_path, make, habit):
    require_as_without_laststep(tmp_path, epochs, make, *habit, at=(3, 4))


class KnowsItsEpoch(Augmented):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch, super().__getitem__(index)


WITH_WORKERS = {
    "weighted": (lambda: augmented(**ORDERS["weighted"](), **WORKERS),),
    "persistent": (lambda: DataLoader(KnowsItsEpoch(), 2, True, collate_fn=list, **PERSISTENT),),
    "persistent and capped": (lambda: augmented(shuffle=True, **PERSISTENT), enumerate, 5),
    "a persistent stream": (lambda: DataLoader(Stream(), 2, collate_fn=list, **PERSISTENT),),
    "torchdata": (lambda: augmented(stateful, shuffle=True, **WORKERS),),
    "torchdata's persistent": (lambda: augmented(stateful, shuffle=True, **PERSISTENT),),
    "torchdata's stream": (lambda: stateful(Listed(ROWS), 2, **PERSISTENT),),
}


def resume_with_workers(folder, name):
    require_as_without_laststep(folder, epochs, *WITH_WORKERS[name], at=(5, 8))


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_WORKERS)
def test_workers_augment_as_they_would_have(tmp_path, name):
    run_ranks(1, resume_with_workers, tmp_path, name)


class Damaged(Augmented):
    def __getitem__(self, index):
        if index == 3:
            raise OSError("this image is damaged")
        return super().__getitem__(index)


def skipping_errors(join, options):
    seed(0)
    loader, trace = DataLoader(Damaged(), 2, collate_fn=list, **options), []
    job = join(data=loader, trace=trace)
    batches = iter(loader)
    for _ in range(job.step, 4):
        try:
            trace.append(plain(next(batches)))
        except OSError:
            trace.append("skipped")
        job.advance()
    return trace


@pytest.mark.parametrize("options", [{}, pytest.param(WORKERS, marks=pytest.mark.slow)])
def test_an_epoch_goes_on_after_an_error_that_the_script_catches(tmp_path, options):
    require_as_without_laststep(tmp_path, skipping_errors, options, at=(2, 3))


class Counted:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return index


def test_a_resume_loads_no_sample_that_it_skips(tmp_path):
    before, after = Counted(), Counted()
    Attempt(tmp_path, saves=[7]).run(epochs, lambda: DataLoader(before, 2, True))
    Attempt(tmp_path, 7).run(epochs, lambda: DataLoader(after, 2, True))
    assert after.loaded == before.loaded[14:]


def test_a_state_is_small_and_later_steps_leave_it_alone():
    def train(join):
        loader, states = augmented(shuffle=True), []
        job = join(data=loader)
        (adapter,) = [item.value for item in job._state._items.all]
        for _ in loader:
            states.append((state := adapter.state_dict(), repr(state)))
            job.advance()
        return states

    states = Attempt(None).run(train)
    assert [repr(state) for state, _ in states] == [text for _, text in states]
    assert len(states[-1][1]) < 1.1 * len(states[0][1])


def by_steps(join, make):
    seed(0)
    loader, trace = make(), []
    job = join(data=loader, trace=trace)
    batches = endless(loader)
    for _ in job.steps(12):
        trace.append((plain(next(batches)), torch.rand(()).item()))
    return trace


def test_a_loop_over_steps_resumes_exactly(tmp_path):
    require_as_without_laststep(tmp_path, by_steps, lambda: augmented(shuffle=True), at=(5, 7))


def with_validation(join):
    seed(0)
    loader, trace = augmented(shuffle=True), []
    validation = augmented(shuffle=True, generator=own_generator())
    job = join(data=loader, validation=validation, trace=trace)
    for epoch in tqdm(range(1, 4), disable=True):
        train_one_epoch(job, loader, trace)
        with torch.no_grad():
            trace.append((epoch, plain(list(validation))))
    return trace


def train_one_epoch(job, loader, trace):
    for batch in loader:
        trace.append(plain(batch))
        job.advance()


def with_trange(join):
    loader, trace = Loader(ROWS, 2) if join is not without_laststep else DataLoader(ROWS, 2), []
    job = join(data=loader, trace=trace)
    for epoch in trange(3, disable=True):
        train_one_epoch(job, loader, trace)
        trace.append(epoch)
    return trace


def counting_what_is_left(join):
    loader, trace, progress = DataLoader(ROWS, 2), [], {"done": 0}
    job = join(data=loader, trace=trace, progress=progress)
    left = 3 - progress["done"]
    for _ in range(left):
        train_one_epoch(job, loader, trace)
        progress["done"] += 1
    return trace


def one_step_for_each_epoch(join):
    seed(0)
    loader, trace = augmented(sampler=DistributedSampler(ROWS, 1, 0)), []
    job = join(data=loader, trace=trace)
    for epoch in range(8):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            trace.append(plain(batch))
        job.advance()
    return trace


@pytest.mark.parametrize(
    "script", [with_validation, with_trange, counting_what_is_left, one_step_for_each_epoch]
)
def test_a_loop_over_a_range_goes_on_with_its_epoch(tmp_path, script):
    require_as_without_laststep(tmp_path, script, at=(5, 7))
    assert "range" not in globals()


def counted_by_hand(join):
    loader = DataLoader(ROWS, 2)
    job = join(data=loader)
    epoch = 0
    while epoch < 3:
        train_one_epoch(job, loader, [])
        epoch += 1


def counted_in_a_generator(join):
    def batches():
        for epoch in itertools.count():
            loader.sampler.set_epoch(epoch)
            yield from loader

    loader = DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0))
    job = join(data=loader)
    for _ in zip(job.steps(3), batches(), strict=False):
        pass


def in_phases(join):
    loader = DataLoader(ROWS, 2)
    job = join(data=loader)
    for _ in range(2):
        for _ in range(2):
            train_one_epoch(job, loader, [])


@pytest.mark.parametrize("script", [counted_by_hand, counted_in_a_generator, in_phases])
def test_a_count_of_epochs_that_would_restart_is_refused(tmp_path, script):
    with pytest.raises(UsageError, match=r"from the start again.*range\(loader.epoch, epochs\)"):
        Attempt(tmp_path, saves=[1]).run(script)
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: DataLoader(ROWS, 5, sampler=DistributedSampler(ROWS, 1, 0)), "batch_size was 2"),
        (lambda: DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 2, 0)), "replicas was 1"),
        (lambda: DataLoader(Stream(), 2), "another kind"),
    ],
)
def test_a_change_that_an_epoch_cannot_follow_is_refused(tmp_path, changed, message):
    def make():
        return DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0))

    Attempt(tmp_path, saves=[1]).run(epochs, make)
    with pytest.raises(ValueError, match=message):
        Attempt(tmp_path, 1).run(epochs, changed)


def test_another_order_is_reported(tmp_path, caplog):
    def seeded(seed):
        return lambda: DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 1, 0, seed=seed))

    Attempt(tmp_path, saves=[1]).run(epochs, seeded(0))
    Attempt(tmp_path, 1).run(epochs, seeded(5))
    assert "it gives another order" in caplog.text
    caplog.clear()


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(numpy.random.default_rng().permutation(100).tolist())


def test_a_stream_that_cannot_be_read_again_is_refused_at_join(tmp_path):
    with pytest.raises(UsageError, match="Give each shuffle a seed"):
        Attempt(tmp_path).run(epochs, lambda: DataLoader(Unseeded(), 2))


def test_an_iterator_from_before_the_state_is_refused(tmp_path):
    def script(join):
        batches = iter(loader := DataLoader(ROWS, 2))
        job = join(data=loader)
        for _ in batches:
            job.advance()

    with pytest.raises(UsageError, match=r"call iter\(loader\) after laststep.join"):
        Attempt(tmp_path).run(script)


def test_batches_in_no_fixed_order_are_refused():
    with pytest.raises(TypeError, match="in_order=False"):
        State(data=DataLoader(ROWS, in_order=False, **WORKERS))


def test_the_bare_state_of_a_stateful_data_loader_still_loads(tmp_path):
    def script(join):
        loader = stateful(ROWS, 2)
        join(data=loader)
        return [batch.tolist() for batch in loader]

    earlier = stateful(ROWS, 2)
    list(itertools.islice(earlier, 3))
    bare = types.SimpleNamespace(state_dict=earlier.state_dict, load_state_dict=id)
    Attempt(tmp_path, saves=[1]).run(lambda join: join(data=bare).advance())
    assert Attempt(tmp_path, 1).run(script) == [[6, 7], [8, 9]]


def test_a_script_may_still_save_and_load_its_stateful_data_loader():
    def script(join):
        loader = stateful(ROWS, 2, shuffle=True)
        job, seen = join(data=loader), []
        for batch in loader:
            seen.append((batch.tolist(), loader.state_dict()))
            job.advance()
        loader.load_state_dict(seen[2][1])
        return [batch for batch, _ in seen[3:]], [batch.tolist() for batch in loader]

    first, again = Attempt(None).run(script)
    assert first == again
