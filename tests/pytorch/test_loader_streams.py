"""Streams are split rightly between ranks, and resume exactly whatever their state leaves out."""

import itertools
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from laststep.errors import UsageError
from laststep.torch import Loader
from laststep.torch._sources import stream_split
from tests.pytorch.ranks import run_ranks
from tests.pytorch.resumes import Attempt, calm_and_resumed


class Listed(IterableDataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __iter__(self):
        return iter(self.samples)


def two_epochs(join, make, batch_size=5, options=None, in_step=int):
    loader, seen = Loader(make(), batch_size, **(options or {})), [[], []]
    job = join(data=loader, seen=seen)
    for epoch in range(loader.epoch, 2):
        for batch in loader:
            seen[epoch] += (batch["id"] if isinstance(batch, dict) else batch).tolist()
            in_step()
            job.advance()
    return seen


def hugging_face(seed=0):
    import datasets

    rows = datasets.Dataset.from_dict({"id": list(range(200))})
    return rows.to_iterable_dataset(num_shards=4).shuffle(seed=seed, buffer_size=40)


class Buffered(IterableDataset):
    """Its state says how far it has read, and leaves out the samples that wait in its buffer."""

    position = 0

    def __iter__(self):
        buffer = []
        while buffer or self.position < 200:
            while len(buffer) < 20 and self.position < 200:
                buffer.append(self.position)
                self.position += 1
            yield buffer.pop(random.randrange(len(buffer)))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class ShuffledInPlace(Listed):
    """Each epoch's order follows from the last one's, and from a generator that has no seed."""

    def __init__(self):
        super().__init__(range(200))
        self.generator = random.Random()

    def __iter__(self):
        self.generator.shuffle(self.samples)
        yield from self.samples


@pytest.mark.parametrize("make", [hugging_face, Buffered, ShuffledInPlace])
def test_a_stream_whose_state_is_not_whole_resumes_exactly(tmp_path, caplog, make):
    at = (3, 25, 40, 65)
    calm, resumed = calm_and_resumed(tmp_path, two_epochs, make, at=at)
    assert [sorted(each) for each in calm] == [list(range(200))] * 2
    assert calm[0] != calm[1]
    assert resumed == dict.fromkeys(at, calm)
    assert "not exact" not in caplog.text


def hugging_face_in_workers(folder):
    return calm_and_resumed(folder, two_epochs, hugging_face, 5, {"num_workers": 2}, at=(31, 75))


@pytest.mark.slow
def test_a_shuffled_hugging_face_stream_resumes_exactly_in_workers(tmp_path):
    [(calm, resumed)] = run_ranks(1, hugging_face_in_workers, tmp_path)
    assert [sorted(each) for each in calm] == [list(range(200))] * 2
    assert resumed[31] == resumed[75] == calm


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(numpy.random.default_rng().permutation(200).tolist())


@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: hugging_face(None), "without a seed"), (Unseeded, "other samples each time")],
)
def test_a_stream_that_no_resume_could_repeat_is_refused_at_the_first_start(
    tmp_path, make, message
):
    with pytest.raises(UsageError, match=message):
        Attempt(tmp_path).run(two_epochs, make, 5, None, pytest.fail)


def test_a_stream_that_has_changed_since_the_checkpoint_is_reported(tmp_path, caplog):
    Attempt(tmp_path, saves=[2]).run(two_epochs, lambda: Listed(range(20)))
    Attempt(tmp_path, 2).run(two_epochs, lambda: Listed(range(1, 21)))
    assert "Listed gives other samples before the saved position" in caplog.text


@pytest.mark.parametrize("state", [None, {"position": 4}])
def test_a_position_of_the_first_release_still_loads(state):
    class Counting(Buffered):
        def __iter__(self):
            return iter(range(self.position, 8))

    lane = {"reads": ((2, 2),), "dataset": state, "iterator": None, "next_read": (1, 4, 2)}
    loader = Loader(Counting() if state else Listed(range(8)), 2)
    loader.load_state_dict(
        {"epoch": 1, "lanes": [lane | {"ended": False}], "turn": 1, "shards": None}
    )
    assert (loader.epoch, torch.cat(list(loader)).tolist()) == (1, [4, 5, 6, 7])
    indexed = Loader(range(8), 2)
    indexed.load_state_dict({"epoch": 1, "used": 4, "length": 8, "shuffle": False, "seed": None})
    assert (indexed.batches_left(), torch.cat(list(indexed)).tolist()) == (2, [4, 5, 6, 7])


class Noisy:
    def __init__(self):
        self.held, self.made_late = numpy.random.default_rng(), None

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.made_late = self.made_late or random.Random()
        return self.held.random() + self.made_late.random()


def test_generators_that_a_dataset_owns_repeat_after_a_resume(tmp_path):
    calm, resumed = calm_and_resumed(tmp_path, two_epochs, Noisy, at=[1, 3])
    assert len({*calm[0], *calm[1]}) == 20
    assert resumed[1] == resumed[3] == calm


class FromAGenerator(IterableDataset):
    def __init__(self):
        self.samples = (each for each in itertools.count(dist.get_rank(), 2))

    def __iter__(self):
        return self.samples


def on_two_ranks(folder):
    rank, found = dist.get_rank(), {}
    cases = {
        "split": (lambda: Listed(range(rank, 12, 2)), {}),
        "same": (lambda: Listed(range(12)), {}),
        "same, said to be split": (lambda: Listed(range(12)), {"presharded": True}),
        "uneven": (lambda: Listed(range(8, 12) if rank else range(8)), {}),
    }
    for name, (make, options) in cases.items():
        at = [3]
        found[name], resumed = calm_and_resumed(
            folder / name, two_epochs, make, 2, options, dist.barrier, at=at
        )
        assert resumed[3] == found[name], name
    found["used up by reading"] = next(iter(Loader(FromAGenerator(), 2))).tolist()

    shuffled = Listed(random.Random(rank).sample(range(40), 40))
    with pytest.raises(UsageError, match=r"same samples in different orders.* same seed"):
        next(iter(Loader(shuffled, 2)))
    with pytest.raises(UsageError, match="can have no global_batch_size"):
        next(iter(Loader(Listed(range(rank, 12, 2)), 2, global_batch_size=4)))

    alone = [dist.new_group([each]) for each in range(2)][rank]
    peers = Loader(Listed(range(rank, 12, 2)), 2, data_parallel=alone)
    if rank == 0:
        next(iter(peers))
        stream_split.PEER_TIMEOUT_SECONDS[False] = 0
        found["alone"] = torch.cat(list(Loader(Listed(range(8)), 2))).tolist()
    dist.barrier()
    if rank == 1:
        with pytest.raises(UsageError, match="tensor-parallel peers, read different streams"):
            next(iter(peers))
    return found


def test_ranks_find_out_how_a_stream_is_split(tmp_path):
    first, second = run_ranks(2, on_two_ranks, tmp_path)
    for name in ("split", "same", "same, said to be split"):
        assert (first[name], second[name]) == ([[*range(0, 12, 2)]] * 2, [[*range(1, 12, 2)]] * 2)
    assert (first["uneven"], second["uneven"]) == ([[*range(8)]] * 2, [[8, 9, 10, 11] * 2] * 2)
    assert (first["used up by reading"], second["used up by reading"]) == ([0, 2], [1, 3])
    assert first["alone"] == [0, 2, 4, 6]
