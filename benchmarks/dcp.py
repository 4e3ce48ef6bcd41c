"""Compares `laststep.dcp`'s writer and reader with those of PyTorch Distributed Checkpoint.

    python -m benchmarks.dcp --dir /a/folder/on/the/disk/to/measure

Both save with `dcp.async_save`, and take turns within each round. Linux only.
"""

import tempfile
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp

from benchmarks.checkpoint import (
    Dcp,
    DcpAsync,
    Method,
    make_model,
    measure,
    parse_arguments,
    typical,
)
from laststep.dcp import StorageReader, StorageWriter


class Theirs(DcpAsync):
    """Saves with `FileSystemWriter`, and loads with `FileSystemReader`."""

    load = Dcp.load


class Ours(Method):
    """Saves with laststep's writer, and verifies the checksums when it loads."""

    def save(self, folder):
        self.wait = dcp.async_save(self.tensors, storage_writer=StorageWriter(folder)).result

    def load(self, folder):
        dcp.load(self.tensors, storage_reader=StorageReader(folder))


def main():
    args = parse_arguments(__doc__)
    warnings.filterwarnings("ignore", "torch.distributed is")
    model = make_model(args.mib << 20, args.tensors)
    with tempfile.TemporaryDirectory(dir=args.dir) as root:
        methods = {"DCP": Theirs(model), "laststep": Ours(model)}
        median = typical(measure(methods, Path(root), args.rounds + 1))
    print(f"{'seconds':10}{'DCP':>10}{'laststep':>10}{'ratio':>8}{'target':>8}")
    for phase, target in (("stall", 1.0), ("durable", 0.6), ("load", None)):
        theirs, ours = median["DCP", phase], median["laststep", phase]
        row = f"{phase:10}{theirs:10.3f}{ours:10.3f}{ours / theirs:8.2f}"
        if target:
            row += f"{target:8.1f}  {'met' if round(ours / theirs, 2) <= target else 'MISSED'}"
        print(row)


if __name__ == "__main__":
    main()
