"""A plain DataLoader, resumed at each batch, yields what it yields when it is left alone."""

import itertools
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from laststep import UsageError
from laststep.torch import State, _random
from laststep.torch._sources.tracked_loader import TrackedLoader
from tests.pytorch.ranks import checkpoint_at

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Augmented(Dataset):
    def __init__(self):
        self.transforms = [{"rng": numpy.random.default_rng(1)}]
        self.made_on_first_use = None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.made_on_first_use = self.made_on_first_use or random.Random(2)
        info = get_worker_info()
        own = self.transforms[0]["rng"].random(), self.made_on_first_use.random()
        noise = torch.rand(()).item(), random.random(), numpy.random.rand()
        return index, info and (info.id, info.seed), *noise, *own


class Stream(IterableDataset):
    """Counts its epochs, and shuffles as it goes with the generator that the steps use too."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        left = list(range(5 if get_worker_info() else 10))
        while left:
            yield self.epoch, left.pop(torch.randint(len(left), ()))
        torch.rand(())


class Buckets:
    """Shuffles a list in place for each epoch, and draws again for each batch."""

    def __init__(self):
        self.indices = list(range(10))

    def __iter__(self):
        random.shuffle(self.indices)
        left = list(self.indices)
        return ([left.pop(torch.randint(len(left), ())) for _ in range(2)] for _ in range(5))


class StreamWithADefault(Stream):
    """Has no attribute of its own until its first epoch."""

    epoch = 0

    def __init__(self):
        pass


class Rotating:
    """Begins each epoch one index later, by a count that its first epoch creates."""

    def __iter__(self):
        self.epoch = getattr(self, "epoch", -1) + 1
        return iter(numpy.roll(range(10), self.epoch).tolist())


def loader_of(kind, **options):
    if options.get("num_workers"):
        options["multiprocessing_context"] = "fork"
    if kind == "buckets":
        return DataLoader(Augmented(), batch_sampler=Buckets(), collate_fn=list, **options)
    if kind == "rotating":
        return DataLoader(Augmented(), 2, sampler=Rotating(), collate_fn=list, **options)
    if kind == "stream with a default":
        return DataLoader(StreamWithADefault(), 2, collate_fn=list, **options)
    if kind == "stream":
        return DataLoader(Stream(), 2, collate_fn=list, **options)
    generator = torch.Generator().manual_seed(3) if kind == "own generator" else None
    return DataLoader(Augmented(), 2, True, collate_fn=list, generator=generator, **options)


def train(loader, cap, save=lambda *position: None, epoch=0, batch=0):
    seen = []
    for number in range(epoch, 2):
        for used, samples in enumerate(itertools.islice(iter(loader), cap - batch), batch + 1):
            seen.append((samples, torch.rand(()).item()))
            save(len(seen), number, used)
        batch = 0
        save(len(seen), number + 1, None)
    return seen


def seed(value):
    for setter in (torch.manual_seed, random.seed, numpy.random.seed):
        setter(value)


WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
CASES = {
    "no workers": ("shuffled", 9, {}),
    "own generator": ("own generator", 9, {}),
    "a sampler that keeps state": ("buckets", 9, {}),
    "a sampler that creates its counter": ("rotating", 9, {}),
    "a stream that creates its counter": ("stream with a default", 9, {}),
    "a stream that creates its counter in workers": ("stream with a default", 9, PERSISTENT),
    "a stream": ("stream", 9, {}),
    "workers": ("shuffled", 3, WORKERS),
    "persistent workers and short epochs": ("buckets", 2, PERSISTENT),
    "a stream in persistent workers": ("stream", 9, PERSISTENT),
}


@pytest.mark.parametrize(("kind", "cap", "options"), CASES.values(), ids=CASES)
def test_a_resumed_loader_yields_what_a_plain_one_does(tmp_path, kind, cap, options):
    seed(0)
    plain = train(loader_of(kind, **options), cap)
    seed(0)
    tracked, saves = TrackedLoader(loader_of(kind, **options)), []

    def save(steps, epoch, batches):
        saves.append((steps, epoch, batches, tracked.describe(batches), _random.capture()))

    assert train(tracked.loader, cap, save) == plain
    tracked.close()
    # Starting workers is what costs: the first batch, the epoch's end, and the batch after it.
    end = next(i for i, each in enumerate(saves) if each[2] is None)
    chosen = [saves[0], saves[end], saves[end + 1]] if options else saves[:-1]
    for number, (steps, epoch, batches, described, generators) in enumerate(chosen):
        checkpoint, loaded = checkpoint_at(tmp_path / str(number), blocking=True), {}
        checkpoint.directory.mkdir()
        State(loader=described).save(checkpoint).result()
        State(loader=loaded).load(checkpoint)
        _random.restore(generators)
        tracked = TrackedLoader(loader_of(kind, **options))
        tracked.resume(loaded, batches or 0)
        assert train(tracked.loader, cap, epoch=epoch, batch=batches or 0) == plain[steps:], steps
        tracked.close()


def test_batches_that_were_read_ahead_come_again():
    tracked = TrackedLoader(loader_of("shuffled", **WORKERS))
    batches = list(tracked.loader)
    resumed = TrackedLoader(loader_of("shuffled", **WORKERS))
    resumed.resume(tracked.describe(3), 3)
    assert list(resumed.loader) == batches[3:]


def test_a_generator_that_the_steps_share_with_the_dataset_is_as_they_left_it():
    tracked, resumed = (TrackedLoader(loader_of("shuffled")) for _ in range(2))
    next(iter(tracked.loader))
    shared = tracked.loader.dataset.transforms[0]["rng"]
    shared.random()
    resumed.resume(tracked.describe(1), 1)
    iter(resumed.loader)
    assert resumed.loader.dataset.transforms[0]["rng"].random() == shared.random()


def test_batches_in_no_fixed_order_are_refused():
    with pytest.raises(UsageError, match="leave in_order out"):
        TrackedLoader(loader_of("shuffled", in_order=False, **WORKERS))
