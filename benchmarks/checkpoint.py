"""Compares checkpoint speed and memory with other libraries and with the hardware's limits.

    python -m benchmarks.checkpoint --dir /a/folder/on/the/disk/to/measure

Methods take turns within each round, so that a slow spell of the disk hits them all. Orbax takes
part if it is installed (the `jax` extra). Commits go to a real etcd, from PATH. Linux only.
Saves go straight to the disk here; `benchmarks.peers` measures those that go to memory first.
"""

import argparse
import asyncio
import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import statistics
import tempfile
import time
import uuid
import warnings
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from laststep import Checkpoint
from laststep.torch import State
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.manifest import Manifest
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.schema.keys import COMMITS, JobKey
from laststep_store.schema.record_cache import RecordCache
from tests.support.etcd import Etcd

JOB = JobKey("default", "benchmark")


def make_model(size, count):
    """Returns a model of about `size` bytes in `count` tensors."""
    rows = max(1, size // count // 4 // 256)
    return torch.nn.ParameterList(torch.rand(rows, 256) for _ in range(count))


def raw(tensor):
    """Returns a view of a tensor's bytes."""
    return memoryview(tensor.numpy()).cast("B")


def flush(folder, evict=False):
    """Syncs a folder's files to disk, and with `evict` drops them from the page cache."""
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        if evict:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


class Method:
    """One way to save a model.

    `save` returns once training could go on, and `wait` returns once the files are written.
    """

    load = None

    def __init__(self, model):
        self.tensors = dict(model.state_dict())

    def wait(self):
        pass


class Memcpy(Method):
    """Copies the tensors in memory, which is the lower bound for a save's stall."""

    def __init__(self, model):
        super().__init__(model)
        self.memory = torch.ones(sum(t.nbytes for t in self.tensors.values()), dtype=torch.uint8)

    def save(self, folder):
        address = self.memory.data_ptr()
        for tensor in self.tensors.values():
            ctypes.memmove(address, tensor.data_ptr(), tensor.nbytes)
            address += tensor.nbytes


class Raw(Method):
    """Writes and reads the tensors' bytes, which is the lower bound for disk time."""

    def save(self, folder):
        with (folder / "raw").open("wb") as file:
            for tensor in self.tensors.values():
                file.write(raw(tensor))

    def load(self, folder):
        with (folder / "raw").open("rb") as file:
            for tensor in self.tensors.values():
                file.readinto(raw(tensor))


class TorchSave(Method):
    """Saves with `torch.save`."""

    def save(self, folder):
        torch.save(self.tensors, folder / "model.pt")

    def load(self, folder):
        for name, tensor in torch.load(folder / "model.pt").items():
            self.tensors[name].copy_(tensor)


class Dcp(Method):
    """Saves with PyTorch Distributed Checkpoint (DCP), blocking until the files are written."""

    def save(self, folder):
        dcp.save(self.tensors, checkpoint_id=folder)

    def load(self, folder):
        dcp.load(self.tensors, checkpoint_id=folder)


class DcpAsync(Method):
    """Saves with `async_save` of PyTorch Distributed Checkpoint."""

    def save(self, folder):
        self.wait = dcp.async_save(self.tensors, checkpoint_id=folder).result


class Orbax(Method):
    """Saves with Orbax, from NumPy arrays, which like tensors are mutable and must be copied."""

    def __init__(self, model):
        import orbax.checkpoint

        self.arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
        self.checkpointer = orbax.checkpoint.StandardCheckpointer()
        self.wait = self.checkpointer.wait_until_finished

    def save(self, folder):
        self.checkpointer.save(folder / "orbax", self.arrays)

    def load(self, folder):
        self.checkpointer.restore(folder / "orbax", self.arrays)


class Sidecar:
    """Does the sidecar's work on storage and etcd directly, without a sidecar process."""

    def __init__(self, stack):
        etcd = stack.enter_context(Etcd(stack.enter_context(tempfile.TemporaryDirectory())))
        self.run = stack.enter_context(asyncio.Runner()).run
        self.store = EtcdStore(
            Connection(tuple(etcd.endpoints), etcd.environ()["LASTSTEP_STORE_CA"])
        )
        self.run(self.store.__aenter__())
        stack.callback(lambda: self.run(self.store.__aexit__()))

    async def commit(self, checkpoint):
        """Seals a checkpoint, records its commit in etcd, and marks it in storage."""
        name = checkpoint.directory.name
        repository = open_repository(str(checkpoint.directory.parent))
        counts = {"sequence": 1, "attempt": 1, "step": 1, "world_size": 1}
        draft = Manifest(
            uuid=checkpoint.uuid,
            reason="manual",
            timestamp=datetime.now(UTC),
            files=tuple(checkpoint.declared),
            complete=True,
            **counts,
        )
        await repository.require_owner(JOB)
        commit = await repository.seal(name, draft)
        record = RecordCache(JOB).transaction().absent(COMMITS + name).put(COMMITS + name, commit)
        if not (commit.checksummed and await record.commit(self.store)):
            raise RuntimeError(f"{name} was not committed with all its checksums")
        await repository.mark(commit)
        return commit

    async def verify(self, root, commit):
        """Verifies all files of a checkpoint, as for the resume of a job with one worker."""
        repository = open_repository(str(root))
        manifest = await repository.manifest(commit.name, commit.manifest_checksum)
        await repository.check_all(commit.name, await repository.files_of(commit.name, manifest))


class Ours(Method):
    """Saves with laststep in the background, and commits the checkpoint."""

    blocking = False

    def __init__(self, sidecar, model):
        self.sidecar, self.state = sidecar, State(model=model)
        if not self.blocking:
            self.state.prepare()

    def save(self, folder):
        identity = str(uuid.uuid4())
        self.checkpoint = Checkpoint(folder, str(folder), 1, "manual", self.blocking, identity)
        self.writing = self.state.save(self.checkpoint)

    def wait(self):
        self.writing.result()
        self.commit = self.sidecar.run(self.sidecar.commit(self.checkpoint))

    def load(self, folder):
        """Loads as a new pod does, after the sidecar's code has verified every file."""
        self.sidecar.run(self.sidecar.verify(folder.parent, self.commit))
        self.state.load(self.checkpoint)


class OursBlocking(Ours):
    """Saves with laststep in blocking mode."""

    blocking = True
    load = None


def measure(methods, root, rounds):
    """Returns the seconds that each round took, by method and phase."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name, method in methods.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            start = time.perf_counter()
            method.save(folder)
            times[name, "stall"].append(time.perf_counter() - start)
            method.wait()
            flush(folder)
            times[name, "durable"].append(time.perf_counter() - start)
            if method.load:
                # Untimed, so that each method's page cache is memory that was just freed. On a
                # virtual machine, memory that has lain idle is several times slower to touch.
                method.load(folder)
                flush(folder, evict=True)
                start = time.perf_counter()
                method.load(folder)
                times[name, "load"].append(time.perf_counter() - start)
            shutil.rmtree(folder)
            flush(root)
    return times


def kibibytes(field):
    """Returns a memory figure from /proc/self/status."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def extra_memory(kind, model, root):
    """Returns how much a save raises peak resident memory, as a share of the model's size."""
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before = kibibytes("VmRSS")
    with tempfile.TemporaryDirectory(dir=root) as folder:
        method = kind(model)
        method.save(Path(folder))
        method.wait()
    return (kibibytes("VmHWM") - before) * 1024 / sum(each.nbytes for each in model)


def typical(times):
    """Returns the median of each series, leaving out the first round as a warm-up."""
    return {key: statistics.median(values[1:]) for key, values in times.items()}


def growth(sidecar, size, count, root, rounds):
    """Returns how much slower saves and loads are with ten times the bytes or the tensors."""
    shapes = {"small": (size // 10, count), "base": (size, count), "many": (size, count * 10)}
    methods = {name: Ours(sidecar, make_model(*shape)) for name, shape in shapes.items()}
    median = typical(measure(methods, root, rounds))
    return [
        (f"{phase}, 10 x the {what}", median[more, phase] / median[less, phase], 10)
        for what, more, less in (("size", "base", "small"), ("tensors", "many", "base"))
        for phase in ("stall", "durable", "load")
    ]


def compare(sidecar, size, count, root, rounds):
    """Times every method, prints the table, and returns (name, ratio, target) rows."""
    model = make_model(size, count)
    blocking = functools.partial(OursBlocking, sidecar)
    background = functools.partial(Ours, sidecar)
    extra = [
        ("extra memory, blocking / state", extra_memory(blocking, model, root), 0.1),
        ("extra memory, background / state", extra_memory(background, model, root), 1.0),
    ]
    ours = background(model)
    kinds = {
        "memcpy": Memcpy,
        "write + fsync": Raw,
        "torch.save": TorchSave,
        "DCP": Dcp,
        "DCP async": DcpAsync,
        **({"Orbax async": Orbax} if importlib.util.find_spec("orbax") else {}),
        "laststep, blocking": blocking,
    }
    methods = {name: kind(model) for name, kind in kinds.items()} | {"laststep": ours}
    times = measure(methods, root, rounds)
    median = typical(times)
    del median["memcpy", "durable"]
    floors = {"stall": "memcpy", "durable": "write + fsync", "load": "write + fsync"}
    print(f"{'seconds (x floor)':20}{'stall':>18}{'durable':>18}{'cold load':>18}")
    for name in methods:
        cells = [
            f"{median[name, phase]:.3f} ({median[name, phase] / median[floor, phase]:.2f})"
            if (name, phase) in median
            else ""
            for phase, floor in floors.items()
        ]
        print(f"{name:20}" + "".join(f"{cell:>18}" for cell in cells))

    def ratio(phase, peer):
        return median["laststep", phase] / median[peer, phase]

    return [
        ("stall / memcpy", ratio("stall", "memcpy"), 1.3),
        ("first stall / memcpy", times["laststep", "stall"][0] / median["memcpy", "stall"], 1.3),
        ("durable / write + fsync", ratio("durable", "write + fsync"), 1.5),
        ("durable / DCP async", ratio("durable", "DCP async"), 0.5),
        ("verified load / raw read", ratio("load", "write + fsync"), 1.5),
        ("verified load / DCP", ratio("load", "DCP"), 1.0),
        *extra,
    ]


def parse_arguments(docstring):
    """Parses the flags of a benchmark that saves a model, and is described by `docstring`."""
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0])
    parser.add_argument("--dir", type=Path, help="where to write; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=1024, help="the state's size")
    parser.add_argument("--tensors", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up")
    args = parser.parse_args()
    if min(args.mib, args.tensors, args.rounds) < 1:
        parser.error("--mib, --tensors and --rounds must be at least 1")
    return args


def main():
    args = parse_arguments(__doc__)
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    with contextlib.ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir))
        setup = (Sidecar(stack), args.mib << 20, args.tensors, Path(root), args.rounds + 1)
        results = compare(*setup) + growth(*setup)
    print(f"\n{'laststep':36}{'ratio':>8}{'target':>8}")
    for name, value, target in results:
        verdict = "met" if round(value, 2) <= target else "MISSED"
        print(f"{name:36}{value:8.2f}{target:8.1f}  {verdict}")


if __name__ == "__main__":
    main()
