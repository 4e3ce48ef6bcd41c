"""A Loader shares each epoch between the ranks, and resumes after any batch at any size."""

import itertools
import logging
import random

import numpy
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from laststep.torch import Loader, State, _random
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, world_size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(world_size))

    return become


def augmented(index, epoch=0):
    return torch.tensor([index, epoch, torch.rand(()), random.random(), numpy.random.rand()])


class Photos(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 26

    def __getitem__(self, index):
        return augmented(index, self.epoch)


class Stream(IterableDataset):
    """Splits itself unevenly between workers, and can only be read from the start."""

    def __init__(self, size=23):
        self.size = size
        self.position = self.fetched = 0

    def mine(self):
        info = get_worker_info()
        if info is None:
            return range(self.size)
        assert info.dataset is self
        return range(5) if info.id == 0 else range(5, self.size)

    def __iter__(self):
        for index in self.mine():
            self.fetched += 1
            yield augmented(index)


class Shuffling(Stream):
    def __iter__(self):
        buffer = list(super().__iter__())
        while buffer:
            yield buffer.pop(random.randrange(len(buffer)))


class Seekable(Stream):
    def __iter__(self):
        for index in self.mine()[self.position :]:
            self.position += 1
            self.fetched += 1
            yield augmented(index)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class SeekableIterator(Stream):
    def __iter__(self):
        return Cursor(self.mine())


class Cursor:
    state_dict, load_state_dict = Seekable.state_dict, Seekable.load_state_dict

    def __init__(self, indices):
        self.indices, self.position = indices, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.indices):
            raise StopIteration
        self.position += 1
        return augmented(self.indices[self.position - 1])


def indices(batches):
    return [
        int(index) for batch in batches for index in (batch if batch.ndim == 1 else batch[:, 0])
    ]


def test_ranks_share_an_epoch_in_equal_counts_of_batches(as_rank):
    cases = itertools.product(range(1, 20), (1, 2, 3), (1, 2, 4), (False, True))
    for size, batch_size, world_size, drop_last in cases:
        full = batch_size * world_size
        as_rank(0, world_size)
        if drop_last and size < full:
            with pytest.raises(ValueError, match="gives no batch"):
                list(Loader(range(size), batch_size, drop_last=True))
            continue
        seen = []
        for rank in range(world_size):
            as_rank(rank, world_size)
            loader = Loader(range(size), batch_size, shuffle=True, drop_last=drop_last)
            batches = list(loader)
            assert len(batches) == len(loader)
            assert all(len(b) == batch_size if drop_last else len(b) <= batch_size for b in batches)
            seen += indices(batches)
        assert len(set(seen)) == (size - size % full if drop_last else size)
        # Only where there are too few samples to give each rank one for each step.
        assert len(seen) == max(len(set(seen)), len(loader) * world_size)


@pytest.mark.parametrize(
    ("dataset", "options"), [(Photos, {"shuffle": True}), (Seekable, {}), (Shuffling, {})]
)
def test_changing_the_world_size_skips_and_repeats_nothing(as_rank, dataset, options):
    seen, position = [], None
    for world_size, steps in ((4, 1), (1, 2), (3, 1), (2, None)):
        for rank in range(world_size):
            as_rank(rank, world_size)
            loader = Loader(dataset() if options else dataset(26), 2, **options)
            if position:
                loader.load_state_dict(position)
            seen += indices(itertools.islice(loader, steps))
        position = loader.state_dict()
    assert sorted(seen) == list(range(26))
    assert loader.epoch == 1


def epoch_loop(loader):
    for epoch in range(loader.epoch, 2):
        yield from loader
        yield f"end of epoch {epoch}"


def endless_loop(loader):
    batches = iter(loader)
    while loader.epoch < 2:
        try:
            yield next(batches)
        except StopIteration:
            batches = iter(loader)


def counted_loop(loader):
    """Never lets an iterator run out."""
    batches = iter(loader)
    while (position := loader.state_dict())["epoch"] < 1 or position["used"] < 26:
        if position["used"] == 26:
            batches = iter(loader)
        yield next(batches)


@pytest.mark.parametrize(
    ("loop", "dataset", "workers"),
    [
        (epoch_loop, Photos, 0),
        (endless_loop, Photos, 0),
        (counted_loop, Photos, 0),
        (epoch_loop, Shuffling, 0),
        (epoch_loop, Seekable, 0),
        (endless_loop, SeekableIterator, 0),
        (epoch_loop, Seekable, 2),
        (epoch_loop, Shuffling, 2),
    ],
)
def test_a_resume_after_any_batch_is_exact(tmp_path, loop, dataset, workers):
    arguments = (tmp_path, loop, dataset, workers)
    if workers:
        run_ranks(1, resume_everywhere, *arguments)
    else:
        resume_everywhere(*arguments)


def resume_everywhere(folder, loop, dataset, workers):
    def build():
        return Loader(dataset(), 4, shuffle=dataset is Photos, num_workers=workers)

    loader, calm = build(), []
    for event in loop(loader):
        calm.append(event)
        State(data=loader).save(checkpoint_at(folder / str(len(calm)))).result()
    seen = indices(event for event in calm if not isinstance(event, str))
    assert sorted(seen) == sorted(2 * list(range(26 if dataset is Photos else 23)))
    for count in range(1, 10):
        resumed = build()
        State(data=resumed).load(checkpoint_at(folder / str(count)))
        assert same(calm[count:], list(loop(resumed))), count


def two_epochs(**options):
    loader = Loader(Photos(), 4, shuffle=True, **options)
    before = _random.capture()
    epochs = [torch.cat(list(loader)) for _ in range(2)]
    assert same(before, _random.capture())
    return epochs


def test_workers_change_nothing_and_the_global_generators_are_left_alone():
    first, second = two_epochs()
    assert same([[first, second]], run_ranks(1, two_epochs, num_workers=2, persistent_workers=True))
    assert first[:, 0].tolist() != second[:, 0].tolist()
    assert second[:, 1].unique().tolist() == [1]
    assert torch.cat([first, second])[:, 2:].unique().numel() == 2 * 26 * 3
    assert not same(first, two_epochs(seed=1)[0])


def three_epochs(folder, start=0, stop=None):
    torch.manual_seed(torch.distributed.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(5, 64), nn.Dropout(), nn.Linear(64, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = Loader(Photos(), 2, shuffle=True, num_workers=2, persistent_workers=True)
    state = State(model=model, optimizer=optimizer, schedule=schedule, data=loader)
    if start:
        state.load(checkpoint_at(folder / str(start)))
    seen = []
    for _ in range(loader.epoch, 3):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            seen.append(batch)
            if start + len(seen) == stop:
                state.save(checkpoint_at(folder / str(stop), blocking=True)).result()
                return seen, None
        schedule.step()
    return seen, model.state_dict()


def test_a_run_that_is_preempted_twice_in_one_epoch_ends_as_an_undisturbed_one(tmp_path):
    calm = run_ranks(4, three_epochs, tmp_path)
    # An epoch has four steps, so the second preemption comes just behind its last batch.
    attempts = [run_ranks(4, three_epochs, tmp_path, *span) for span in ((0, 5), (5, 8), (8, None))]
    for rank, (seen, weights) in enumerate(calm):
        assert len(seen) == 12
        assert same(seen, [batch for attempt in attempts for batch in attempt[rank][0]])
        assert same(weights, attempts[-1][rank][1])


@pytest.mark.parametrize(("dataset", "replayed"), [(Seekable, 48), (Stream, 400)])
def test_a_stream_is_replayed_only_if_it_must_be_and_then_while_loading(caplog, dataset, replayed):
    loader = Loader(dataset(5000), 2)
    assert len(list(itertools.islice(loader, 200))) == 200
    resumed = Loader(dataset(5000), 2)
    with caplog.at_level(logging.WARNING, "laststep"):
        resumed.load_state_dict(loader.state_dict())
    assert resumed.dataset.fetched == replayed
    assert ("reading 400 samples again" in caplog.text) == (replayed == 400)
    assert indices([next(iter(resumed))]) == [400, 401]
    assert resumed.dataset.fetched == replayed + 2


def test_a_presharded_stream_is_not_sharded_again(as_rank):
    as_rank(1, 2)
    loader = Loader(Seekable(), 2, presharded=True)
    assert indices(itertools.islice(loader, 2)) == [0, 1, 2, 3]
    position = loader.state_dict()
    as_rank(1, 3)
    with pytest.raises(ValueError, match="same number of ranks"):
        loader.load_state_dict(position)


@pytest.mark.parametrize(
    ("saved", "now", "message"),
    [
        (Loader(range(9), 2), Loader(range(8), 2), "length was 9 in the checkpoint, and is 8"),
        (Loader(range(9), 2, True), Loader(range(9), 2, True, 1), "seed was 0"),
        (Loader(range(9), 2), Loader(Stream(), 2), "another kind of dataset"),
        (Loader(Stream(), 2), Loader(Stream(), 2, num_workers=2), "another num_workers"),
        (Loader(Stream(), 2), Loader(Stream(1), 2), "ended after 1 samples"),
    ],
)
def test_a_position_in_other_data_is_refused(saved, now, message):
    next(iter(saved))
    with pytest.raises(ValueError, match=message):
        now.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"batch_size": 0}, "positive integer"),
        (range(4), {"batch_size": None}, "either batch_size or batch_sampler"),
        (range(4), {"sampler": [0], "shuffle": True}, "each decide the order"),
        (range(4), {"generator": torch.Generator()}, "takes no generator"),
        (range(4), {"in_order": False}, "in_order"),
        (range(4), {"presharded": True}, "streams and samplers"),
        ([], {}, "0 samples"),
        (Stream(), {"shuffle": True}, "shuffle itself"),
        (Stream(), {"num_worker": 1}, "num_worker"),
        (Stream(0), {}, "gave no batch"),
    ],
)
def test_invalid_arguments_are_refused_with_their_cause(dataset, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Loader(dataset, **{"batch_size": 2} | options))


def test_an_iterator_from_before_a_load_is_refused():
    loader = Loader(range(9), 2)
    batches = iter(loader)
    next(batches)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="out of date"):
        next(batches)


class Passes(IterableDataset):
    """Counts its passes itself, and its position is live."""

    def __init__(self, size):
        self.size, self.passes, self.position = size, 0, 0

    def __iter__(self):
        return self.read_from(self.position)

    def read_from(self, start):
        info = get_worker_info()
        mine = range(self.size)[info.id :: info.num_workers] if info else range(self.size)
        for self.position in range(start + 1, len(mine) + 1):
            yield 100 * self.passes + mine[self.position - 1]
        self.end_pass()

    def end_pass(self):
        self.passes, self.position = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "position": self.position}

    def load_state_dict(self, state):
        vars(self).update(state)


class PassesFromABookmark(Passes):
    """Starts at zero unless a state was just loaded, and its last state says "nothing is left"."""

    bookmark = 0

    def __iter__(self):
        start, self.bookmark = self.bookmark, 0
        return self.read_from(start)

    def end_pass(self):
        self.passes += 1

    def load_state_dict(self, state):
        vars(self).update(state, bookmark=state["position"])


def resume_between_passes(folder, dataset, size, workers=0, drop_last=False):
    def build():
        return Loader(dataset(size), 3, drop_last=drop_last, num_workers=workers)

    def events(loader):
        for _ in range(loader.epoch, 3):
            yield from (batch.tolist() for batch in loader)
            yield []

    loader, calm = build(), []
    for event in events(loader):
        calm.append(event)
        State(data=loader).save(checkpoint_at(folder / str(len(calm)))).result()
    used = range(size - size % 3 if drop_last else size)
    seen = sorted(itertools.chain(*calm))
    assert seen == [100 * epoch + index for epoch in range(3) for index in used]
    for count in range(1, 2 * len(calm) // 3 + 1):
        resumed, again = build(), build()
        State(data=resumed).load(checkpoint_at(folder / str(count)))
        again.load_state_dict(resumed.state_dict())
        assert list(events(again)) == calm[count:], count


@pytest.mark.parametrize("dataset", [Passes, PassesFromABookmark])
@pytest.mark.parametrize(("size", "drop_last"), [(2, False), (6, False), (7, False), (7, True)])
def test_a_stream_keeps_its_state_from_one_epoch_to_the_next(tmp_path, dataset, size, drop_last):
    resume_between_passes(tmp_path, dataset, size, drop_last=drop_last)


def test_each_worker_keeps_its_stream_state_from_one_epoch_to_the_next(tmp_path):
    run_ranks(1, resume_between_passes, tmp_path, PassesFromABookmark, 5, 2)


def test_stream_state_that_no_longer_fits_between_epochs_is_refused():
    loader, resumed = Loader(Passes(4), 3), Loader(Passes(4), 3, num_workers=2)
    list(loader)
    with pytest.raises(ValueError, match="from its saved state with another num_workers"):
        resumed.load_state_dict(loader.state_dict())


class SeedsByIndex(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return get_worker_info().seed


class BaseSeeds(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        yield from [info.seed - info.id] * 2


def worker_seeds(dataset, **options):
    """Returns the workers' seeds in two epochs, and checks that a resume meets the same seeds."""
    loader, resumed = (Loader(dataset(), 1, num_workers=2, **options) for _ in range(2))
    first, batches = indices(loader), iter(loader)
    second = indices([next(batches)])
    resumed.load_state_dict(loader.state_dict())
    second += indices(batches)
    assert indices(resumed) == second[1:]
    return first + second


def all_worker_seeds():
    return {
        "indexed": worker_seeds(SeedsByIndex, persistent_workers=True),
        "shared": worker_seeds(BaseSeeds),
        "presharded": worker_seeds(BaseSeeds, presharded=True),
    }


def test_worker_seeds_differ_by_epoch_and_rank_and_survive_a_resume():
    first, second = run_ranks(2, all_worker_seeds)
    assert len({*first["indexed"], *second["indexed"]}) == 8
    # One for each epoch and rank; but ranks that share a stream have to shuffle it alike.
    assert len({*first["presharded"], *second["presharded"]}) == 4
    assert first["shared"] == second["shared"]
    assert len(set(first["shared"])) == 2


class Curriculum(Photos):
    def __len__(self):
        return 12 + 2 * self.epoch


def test_a_dataset_that_grows_with_each_epoch_resumes_in_the_middle_of_one():
    loader, resumed = (Loader(Curriculum(), 2, shuffle=True) for _ in range(2))
    list(loader)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(resumed)), torch.cat(list(batches)))
