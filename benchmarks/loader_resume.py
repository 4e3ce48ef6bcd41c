"""Times the resume of a plain DataLoader far into an epoch, and counts the samples loaded twice.

    python -m benchmarks.loader_resume [--used 1000000]

The time runs from the load of the checkpoint to the first batch. Beside it stand the first batch of
a fresh epoch, which any start pays, and a resume that reads the used batches again and drops them.
A sample costs next to nothing here, which favours that resume.
"""

import argparse
import itertools
import multiprocessing
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler

from tests.pytorch.resumes import Attempt

BATCH = 250
TARGET_SECONDS = 1.0


class Samples:
    """A dataset that marks each sample that it loads, in memory that its workers share."""

    def __init__(self, size):
        self.loaded = multiprocessing.RawArray("b", size)

    def __len__(self):
        return len(self.loaded)

    def __getitem__(self, index):
        self.loaded[index] = 1
        return index


def orders(size):
    weights = torch.arange(1.0, size + 1)
    return {
        "shuffled": lambda: {"shuffle": True},
        "distributed": lambda: {"sampler": DistributedSampler(range(size), 1, 0)},
        "weighted": lambda: {"sampler": WeightedRandomSampler(weights, size, replacement=False)},
    }


def train(join, loader, steps):
    """Returns the seconds from `join` to the first batch, and the batches of `steps` steps."""
    began, seconds, batches = time.perf_counter(), None, []
    job = join(data=loader)
    for batch in loader:
        seconds = seconds or time.perf_counter() - began
        batches.append(batch)
        job.advance()
        if len(batches) == steps:
            break
    return seconds, batches


def measure(folder, size, steps, options):
    def loader(dataset):
        torch.manual_seed(0)
        return DataLoader(dataset, BATCH, **options())

    fresh, batches = Attempt(folder, saves=[steps]).run(train, loader(Samples(size)), steps + 1)
    samples = Samples(size)
    resumed, (first,) = Attempt(folder, steps).run(train, loader(samples), 1)
    assert torch.equal(first, batches[steps])
    twice = sum(samples.loaded[index] for index in torch.cat(batches[:steps]).tolist())
    again, began = loader(Samples(size)), time.perf_counter()
    next(itertools.islice(again, steps, None))
    return resumed, fresh, time.perf_counter() - began, twice


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loader_resume", description=__doc__)
    parser.add_argument("--used", type=int, default=1_000_000, help="samples before the position")
    steps = parser.parse_args().used // BATCH
    size = steps * BATCH * 5 // 4
    torch.set_num_threads(1)
    print(f"{steps * BATCH} of {size} samples used; the target is {TARGET_SECONDS} s and 0 twice")
    print(f"{'sampler':12} workers  resume  fresh epoch  reading again  ratio  loaded twice")
    for (name, order), workers in itertools.product(orders(size).items(), (0, 2)):
        with tempfile.TemporaryDirectory() as folder:
            options = lambda order=order, count=workers: order() | {"num_workers": count}  # noqa: E731
            resumed, fresh, again, twice = measure(Path(folder), size, steps, options)
        print(
            f"{name:12} {workers:7} {resumed:5.2f} s {fresh:10.2f} s {again:12.2f} s "
            f"{resumed / again:6.2f} {twice:13}"
        )


if __name__ == "__main__":
    main()
