"""Measures for how long a background save holds up training, if a step outlasts the copy."""

import itertools
import statistics

from benchmarks.peers import floors, storage
from benchmarks.peers.job import PeerJob
from tests.support.wait import until

EVERY_STEPS = 6


def stall(args):
    memcpy = floors.memcpy_seconds(args.mib << 20)
    step_seconds, saves = max(5 * memcpy, 0.1), args.rounds + 2
    with (
        storage.bucket(args.dir) as bucket,
        PeerJob(
            args.workers, bucket, args.mib, False, step_seconds, every_steps=EVERY_STEPS
        ) as job,
    ):
        job.train()
        until(lambda: len(job.journal.steps()) > saves * EVERY_STEPS, timeout=300)
        stalls = map(max, *(_stalls(job.journal, rank) for rank in range(args.workers)))
    stalls = list(stalls)[:saves]
    print(f"Stalls in ms: {', '.join(f'{1000 * each:.1f}' for each in stalls)}")
    yield "Stall of a background save, median, ms", 1000 * statistics.median(stalls), None
    yield "  memcpy of a worker's state, ms", 1000 * memcpy, None
    yield "  stall / memcpy", statistics.median(stalls) / memcpy, 0.2
    yield "  longest stall / memcpy", max(stalls) / memcpy, None


def _stalls(journal, rank):
    """Returns the time outside the forward and backward pass, for each step that follows a save."""
    pairs = itertools.pairwise(journal.entries("step", rank))
    return [b["time"] - a["time"] - b["computed"] for a, b in pairs if a["step"] % EVERY_STEPS == 0]
