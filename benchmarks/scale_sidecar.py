"""A sidecar's memory and processor time: idle, beside a training rank, and over many saves.

    python -m benchmarks.scale_sidecar --saves 10000

The sidecar, its rank and etcd are real processes. It is the coordinator, which has the most to do,
and it saves to a volume. Linux only.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.scale.cluster import cpu_seconds
from benchmarks.scale.table import print_table
from benchmarks.scale.workers import sidecar_process
from laststep_common.protocol import messages
from laststep_common.protocol.connection import SidecarConnection
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import Attempt, Policy
from tests.sidecar.rig import Rank
from tests.support.etcd import Etcd

KEY, POD, TOKEN = keys.JobKey("benchmarks", "sidecar"), "pod", "token"
PARTS = 10
SCRIPT = """
import time

def pace(seconds):
    for _ in range(10 * seconds):
        time.sleep(0.1)
        job.report(loss=1 / (1 + job.step))
        job.advance()

def save(count):
    for _ in range(count):
        job.advance()
        job.save()
"""


async def start_attempt(connection, path):
    attempt = Attempt("job", 1, TOKEN, "running", (POD,), policy=Policy(str(path)))
    start = (
        RecordCache(KEY).transaction().put(keys.ATTEMPT, attempt).put(keys.TOKEN, TOKEN.encode())
    )
    async with EtcdStore(connection) as store:
        await start.commit(store)


async def until_cleaned_up(connection, saves):
    """Returns how many bytes the job has in the store."""
    records = RecordCache(KEY)
    async with (
        asyncio.timeout(600),
        EtcdStore(connection) as store,
        contextlib.aclosing(store.watch(KEY.prefix)) as updates,
    ):
        while not (records.checkpoint_state and records.checkpoint_state.tidied >= saves):
            records.apply(await anext(updates))
    assert records.save_metrics.failed_saves == 0
    return sum(map(len, records.raw.values()))


def start_worker(stack, socket):
    status = messages.LauncherStatus(1, TOKEN, running=True)
    launcher = SidecarConnection(
        str(socket),
        messages.Hello(messages.VERSION),
        messages.LauncherOrders,
        status=lambda: status,
        on_orders=lambda _: None,
        on_refusal=print,
    )
    launcher.start()
    stack.callback(launcher.close)
    variables = {messages.SOCKET_VARIABLE: str(socket), messages.TOKEN_VARIABLE: TOKEN}
    rank = Rank({"RANK": "0", "WORLD_SIZE": "1", **variables})
    stack.callback(rank.kill)
    rank.run(SCRIPT)
    rank.do("join()")
    return rank


def percent_of_a_core(process, wait):
    used, began = cpu_seconds(process), time.monotonic()
    wait()
    return 100 * (cpu_seconds(process) - used) / (time.monotonic() - began)


def run(directory, seconds, saves):
    with contextlib.ExitStack() as stack:
        connection = Connection.from_environ(stack.enter_context(Etcd(directory)).environ())
        (directory / "run").mkdir()
        asyncio.run(start_attempt(connection, directory / "run"))
        sidecar, socket = stack.enter_context(sidecar_process(KEY, POD, connection, directory))
        rank = start_worker(stack, socket)
        idle = percent_of_a_core(sidecar, lambda: time.sleep(seconds))
        training = percent_of_a_core(sidecar, rank.begin(f"pace({seconds})").result)
        rows = [
            ("idle memory, MiB", sidecar.memory_info().rss / 2**20, 60),
            ("idle CPU, % of a core", idle, 1),
            ("CPU beside a rank that steps and reports, % of a core", training, 1),
        ]
        print(f"{'saves':>8}{'MiB':>10}{'open files':>12}{'store bytes':>13}{'CPU ms a save':>15}")
        parts, each = [], saves // PARTS
        for done in range(each, each * PARTS + 1, each):
            used = cpu_seconds(sidecar)
            rank.begin(f"save({each})").result()
            stored = asyncio.run(until_cleaned_up(connection, done))
            cost = 1000 * (cpu_seconds(sidecar) - used) / each
            memory, files = sidecar.memory_info().rss / 2**20, sidecar.num_fds()
            print(f"{done:8}{memory:10.1f}{files:12}{stored:13}{cost:15.2f}", flush=True)
            parts.append((memory, stored, cost))
    early, late = (
        [statistics.median(figures) for figures in zip(*some, strict=True)]
        for some in (parts[:3], parts[-3:])
    )
    targets = {"memory": 1.05, "records in the store": 1.05, "CPU for a save": None}
    return rows + [
        (f"{name}, in the last saves / in the first", after / before, target)
        for (name, target), before, after in zip(targets.items(), early, late, strict=True)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dir", type=Path, default="/dev/shm", help="for checkpoints and etcd")
    parser.add_argument("--seconds", type=int, default=30, help="of idling, and of training")
    parser.add_argument("--saves", type=int, default=10_000)
    args = parser.parse_args()
    if args.seconds < 1 or args.saves < 10 * PARTS:
        parser.error(f"--seconds must be at least 1, and --saves at least {10 * PARTS}")
    with tempfile.TemporaryDirectory(dir=args.dir) as directory:
        print_table(run(Path(directory), args.seconds, args.saves))


if __name__ == "__main__":
    main()
