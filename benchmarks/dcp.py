"""Compares `laststep.dcp`'s writer and reader with those of PyTorch Distributed Checkpoint.

    python -m benchmarks.dcp --dir /a/folder/on/the/disk/to/measure

Both save with `dcp.async_save`, and take turns within each round. Linux only.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp

from benchmarks.checkpoint import Dcp, DcpAsync, Method, make_model, measure, typical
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
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, help="where to write; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=1024, help="the state's size")
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    args = parser.parse_args()
    if min(args.mib, args.tensors, args.rounds) < 1:
        parser.error("--mib, --tensors and --rounds must be at least 1")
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
