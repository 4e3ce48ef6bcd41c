"""Measures for how long a background save holds up training, if a step outlasts the copy."""

import itertools
import statistics

from benchmarks.peers import floors, storage
from benchmarks.peers.job import PeerJob
from tests.support.wait import until

STEPS_A_SAVE = 8


def stall(args):
    memcpy = floors.memcpy_seconds(args.mib << 20)
    step_seconds, saves = max(5 * memcpy, 0.1), args.rounds + 2
    every = STEPS_A_SAVE * step_seconds
    with (
        storage.bucket(args.dir) as bucket,
        PeerJob(args.workers, bucket, args.mib, False, step_seconds, every_seconds=every) as job,
    ):
        job.train()

        def longest():
            return list(map(max, *(_stalls(job.journal, rank) for rank in range(args.workers))))

        until(lambda: len(longest()) >= saves, timeout=300)
        stalls = longest()
    print(f"Stalls in ms: {', '.join(f'{1000 * each:.1f}' for each in stalls)}")
    yield "Stall of a background save, median, ms", 1000 * statistics.median(stalls), None
    yield "  memcpy of a worker's state, ms", 1000 * memcpy, None
    yield "  stall / memcpy", statistics.median(stalls) / memcpy, 0.2
    yield "  longest stall / memcpy", max(stalls) / memcpy, None


def _stalls(journal, rank):
    """Returns the time outside the forward and backward pass, for each step that follows a save."""
    pairs = itertools.pairwise(journal.entries("step", rank))
    starts = [each["start"] for each in journal.entries("save", rank)]
    return [
        after["time"] - before["time"] - after["computed"]
        for before, after in pairs
        if any(before["time"] <= start < after["time"] for start in starts)
    ]
