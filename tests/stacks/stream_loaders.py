"""Resumes the loaders of streaming libraries, in a process that has one library's stack.

python -m tests.stacks.stream_loaders LIBRARY FOLDER
"""

import argparse
import io
import itertools
import logging
import random
import sys
import tarfile
import types
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from laststep.errors import UsageError
from laststep.torch import Loader, State
from tests.pytorch.resumes import Attempt
from tests.pytorch.test_script_loaders import epochs, require_as_without_laststep, stateful
from tests.pytorch.test_tracked_loader import PERSISTENT, WORKERS

LINES = [each for each in Path(argparse.__file__).read_text().splitlines() if each][:48]
BATCH = 4
AT = (12, 19)
"""The end of the first epoch, and the middle of the second."""


def augment(samples):
    return [(each.get("text") or each["txt"], random.random()) for each in samples]


def require_exact(folder, makers):
    for name, make in makers.items():
        print(name, flush=True)
        require_as_without_laststep(folder / name, epochs, make, at=AT)


def hugging_face(folder):
    import datasets

    def stream(shuffle=True):
        rows = datasets.Dataset.from_dict({"text": LINES}).to_iterable_dataset(num_shards=4)
        return rows.shuffle(seed=1, buffer_size=10) if shuffle else rows

    makers = {
        "in process": lambda: DataLoader(stream(), BATCH, collate_fn=augment),
        "persistent": lambda: DataLoader(stream(), BATCH, collate_fn=augment, **PERSISTENT),
        "torchdata": lambda: stateful(stream(), BATCH, **WORKERS),
        "torchdata, not shuffled": lambda: stateful(stream(shuffle=False), BATCH, **WORKERS),
        "torchdata, augmented": lambda: stateful(
            stream(False), BATCH, collate_fn=augment, **WORKERS
        ),
    }
    require_exact(folder, makers)


def webdataset(folder):
    import webdataset as wds

    shards = [str(folder / f"{number}.tar") for number in range(4)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for at, line in enumerate(LINES[number::4]):
                member = tarfile.TarInfo(f"{number}-{at}.txt")
                member.size = len(line.encode())
                archive.addfile(member, io.BytesIO(line.encode()))

    def stream():
        rows = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=1)
        return rows.compose(wds.detshuffle(10, 5))

    def resampled():
        source = wds.ResampledShards(shards, deterministic=True)
        return wds.DataPipeline(source, wds.tarfile_to_samples()).with_epoch(24)

    def mixed_after_the_workers():
        loader = wds.WebLoader(stream(), batch_size=None, **WORKERS)
        return loader.compose(wds.detshuffle(10, 5)).batched(BATCH, collation_fn=augment)

    makers = {
        "in process": lambda: DataLoader(stream(), BATCH, collate_fn=augment),
        "persistent": lambda: DataLoader(stream(), BATCH, collate_fn=augment, **PERSISTENT),
        "resampled": lambda: DataLoader(resampled(), BATCH, collate_fn=augment, **PERSISTENT),
        "resampled in process": lambda: DataLoader(resampled(), 2, collate_fn=augment),
        "WebLoader": mixed_after_the_workers,
    }
    require_exact(folder, makers)
    with pytest.raises(UsageError, match="detshuffle"):
        Attempt(folder).run(epochs, lambda: DataLoader(stream().shuffle(10), BATCH, **WORKERS))


def mosaic(folder):
    # Only this part needs torchvision, whose wheels do not load beside a CPU build of PyTorch.
    sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
    import streaming

    with streaming.MDSWriter(out=str(folder / "mds"), columns={"text": "str"}) as writer:
        for line in LINES:
            writer.write({"text": line})
    caches = (str(folder / f"cache-{number}") for number in itertools.count())

    def stream(size=BATCH):
        places = {"remote": str(folder / "mds"), "local": next(caches)}
        return streaming.StreamingDataset(**places, shuffle=True, batch_size=size)

    def loader(kind=DataLoader, size=BATCH, **options):
        return lambda: kind(stream(size), size, collate_fn=lambda rows: [augment(rows)], **options)

    makers = {
        "in process": loader(),
        "workers": loader(**WORKERS),
        "StreamingDataLoader": loader(streaming.StreamingDataLoader, **PERSISTENT),
    }
    require_exact(folder, makers)
    with pytest.raises(ValueError, match="batch_size was 4"):
        Attempt(folder / "in process", AT[1]).run(epochs, loader(size=2))
    with pytest.raises(TypeError, match="give it to a DataLoader"):
        Loader(stream(), BATCH)
    with pytest.raises(TypeError, match="wraps a StreamingDataset"):
        State(data=DataLoader(torch.utils.data.ChainDataset([stream()])))


if __name__ == "__main__":
    logging.basicConfig()
    torch.set_num_threads(1)
    globals()[sys.argv[1]](Path(sys.argv[2]))
