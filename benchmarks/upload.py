"""The sidecar's upload beside obstore's own at its best, to a MinIO on loopback, in one run.

    python -m benchmarks.upload --dir /a/folder/for/the/server

`minio` has to be on PATH. Methods take turns within each round. Each upload has a fresh process,
so that its peak memory is its own. Linux only.
"""

import argparse
import asyncio
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
import zlib
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import obstore
from obstore.store import from_url

from laststep_common.formats.files import checksum_text
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import File, Save, SaveResult
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.storage.shards import Shard, ShardKey
from laststep_sidecar.storage.tiers.stored import StorageTier
from tests.support import s3

SAVE = Save(0, 1, "manual")
NAME = checkpoint_name("0123456789abcdef", SAVE)
TARGET = 0.8
# Half of the sidecar's 512Mi.
TARGET_MIB = 256


async def ours(url, stage, files):
    """Makes a shard of the ranks' files, and uploads it."""
    tier, result = open_pod_tiers(str(stage), None).disk, SaveResult(SAVE, files=tuple(files))
    unknown = {"token": "", "origin": "", "writer": ""}
    draft = Shard(key=ShardKey(NAME, 0, 0), world_size=1, attempt=1, result=result, **unknown)
    await StorageTier(open_repository(url)).put(await tier.seal(draft), tier, lambda: False)


async def ours_undeclared(url, stage, files):
    """Uploads files that the ranks took no checksums of."""
    await ours(url, stage, [])


async def library(part_mib, at_once, url, stage, files):
    """Uploads with obstore alone: every file at once, with no bound on memory."""
    put = functools.partial(
        obstore.put_async, from_url(url), chunk_size=part_mib << 20, max_concurrency=at_once
    )
    await asyncio.gather(*(put(f"{NAME}/{f.name}", stage / NAME / f.name) for f in files))


PEERS = {
    f"obstore, {at_once} parts of {mib} MiB": functools.partial(library, mib, at_once)
    for mib, at_once in [(5, 12), (16, 4), (32, 8)]  # the first is its default
}
OURS = {"laststep": ours, "laststep, undeclared": ours_undeclared}


def mebibytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def timed(method, *arguments):
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = mebibytes("VmRSS"), time.perf_counter()
    asyncio.run(method(*arguments))
    return time.perf_counter() - start, mebibytes("VmHWM") - before


def make_files(folder, size, count):
    folder.mkdir(parents=True)
    for number in range(count):
        data = os.urandom(size // count)
        (folder / str(number)).write_bytes(data)
        yield File(str(number), len(data), checksum_text(zlib.crc32(data)))


def measure(minio, stage, files, rounds):
    bucket, results = minio.new_bucket(), defaultdict(list)
    client, spawn = minio.client(bucket), multiprocessing.get_context("spawn")
    for _ in range(rounds):
        for name, method in (PEERS | OURS).items():
            os.sync()
            with ProcessPoolExecutor(1, spawn) as process:
                upload = process.submit(timed, method, f"s3://{bucket}", stage, files)
                results[name].append(upload.result())
            arrived = {each["path"]: each["size"] for each in client.list().collect()}
            if arrived != {f"{NAME}/{file.name}": file.size for file in files}:
                raise RuntimeError(f"{name} did not upload everything")
            client.delete(list(arrived))
    return results


def report(results, mib):
    speeds = {name: mib / statistics.median(s for s, _ in each) for name, each in results.items()}
    best = max(speeds[name] for name in PEERS)
    print(f"{'':32}{'MiB/s':>8}{'x best':>8}{'peak extra MiB':>16}")
    for name, speed in speeds.items():
        peak = max(memory for _, memory in results[name])
        met = speed / best >= TARGET and peak <= TARGET_MIB
        verdict = "" if name in PEERS else "met" if met else "MISSED"
        print(f"{name:32}{speed:8.0f}{speed / best:8.2f}{peak:16.0f}  {verdict}")
    print(f"Target: at least {TARGET} x obstore's best, in at most {TARGET_MIB} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, help="where to write; a temporary folder by default")
    parser.add_argument("--mib", type=int, default=1024, help="the checkpoint's size")
    parser.add_argument("--files", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if min(args.mib, args.files, args.rounds) < 1:
        parser.error("--mib, --files and --rounds must be at least 1")
    with tempfile.TemporaryDirectory(dir=args.dir) as root, s3.Minio(Path(root)) as minio:
        for name in s3.inherited():
            del os.environ[name]
        os.environ.update(s3.environ(minio.url))
        stage = Path(root, "stage")
        files = list(make_files(stage / NAME, args.mib << 20, args.files))
        report(measure(minio, stage, files, args.rounds), args.mib)


if __name__ == "__main__":
    main()
