"""Times a notice's save until it is protected, and the restore on the replacement."""

import functools
import math
import statistics
from typing import NamedTuple

from benchmarks.peers import floors, storage
from benchmarks.peers.job import PeerJob

_MS = 1000


class Notice(NamedTuple):
    """What one notice for the last worker cost, and the plain copies that were timed beside it."""

    protect: float
    """The seconds from the first rank's call of `save` until the coordinator's record."""
    write: float
    """The part of `protect` that the slowest rank spent on its own copy."""
    cpu: float
    """The CPU seconds of the busiest worker until then."""
    tier_bytes: int
    sidecar_bytes: int
    tcp: float
    memcpy: float
    gather: float = math.nan
    """The seconds from the start of the next attempt until every pod has its verified files."""
    load: float = math.nan
    """The seconds that the replacement's rank then needs to fill its tensors."""


def notice(parent, size, mib, replicated, restores, has_saved=False):
    share = (mib << 20) // (size if replicated else 1)
    with storage.bucket(parent) as bucket, PeerJob(size, bucket, mib, replicated) as job:
        job.train()
        if has_saved:
            job.save_once()
        tcp, memcpy = floors.tcp_seconds(share), floors.memcpy_seconds(share)
        floors.warm_free_memory(2 * share)
        before = job.cpu_seconds()
        job.request_save(notice_for=size - 1)
        protected = job.first(lambda records: _protected(records, ordinal=int(has_saved)))
        cpu = max(now - then for now, then in zip(job.cpu_seconds(), before, strict=True))
        saves = job.journal.entries("save")[-size:]
        start, written = min(each["start"] for each in saves), saves[-1]["time"]
        found = Notice(protected - start, written - start, cpu, *job.memory_bytes(), tcp, memcpy)
        return found._replace(**_restore(job, size - 1, share)) if restores else found


def _protected(records, ordinal):
    """Returns when a save became protected, which a small one does by its commit."""
    state = records.checkpoint_state
    if state.last and state.last.error:
        raise RuntimeError(f"the save has failed: {state.last.error}")
    found = state.protected or state.last
    return found and found.save.ordinal == ordinal and found.time


def _restore(job, worker, share):
    job.replace(worker)
    floors.warm_free_memory(2 * share)
    return {"gather": job.train(), "load": job.journal.entries("load", worker)[0]["seconds"]}


@functools.cache
def typical(parent, rounds, *arguments):
    """Returns the medians of several notices, each in a new job."""
    notices = [notice(parent, *arguments) for _ in range(rounds)]
    return Notice(*map(statistics.median, zip(*notices, strict=True)))


def _sharded(args):
    return typical(args.dir, args.rounds, args.workers, args.mib, False, True)


def sharded(args):
    later = typical(args.dir, args.rounds, args.workers, args.mib, False, False, True)
    for name, found in ("a job's first save", _sharded(args)), ("a later save", later):
        yield f"Sharded, {name}: sync step to protected, ms", found.protect * _MS, None
        yield "  of which the ranks' own copy, ms", found.write * _MS, None
        yield "  TCP copy of the leaving share, ms", found.tcp * _MS, None
        yield "  to protected / TCP copy", found.protect / found.tcp, 1.3


def restore(args):
    found = _sharded(args)
    yield "Restore from a peer into the pod's memory, verified, ms", found.gather * _MS, None
    yield "  and from there into the tensors, ms", found.load * _MS, None
    yield "  verified in the pod / TCP copy", found.gather / found.tcp, 1.5
    yield "  verified and in the tensors / TCP copy", (found.gather + found.load) / found.tcp, 1.5


def replicated(args):
    found = typical(args.dir, args.rounds, args.workers, args.mib, True, False)
    yield "Replicated: sync step to protected, ms", found.protect * _MS, None
    yield "  of which the staying ranks' own copy, ms", found.write * _MS, None
    yield f"  memcpy of the share, 1/{args.workers} of the state, ms", found.memcpy * _MS, None
    yield "  to protected / memcpy", found.protect / found.memcpy, 2


def growth(args):
    tenth = max(args.mib // 10, 1)
    small = typical(args.dir, args.rounds, args.workers, tenth, False, False)
    wide = typical(args.dir, 1, 4 * args.workers, tenth, False, False)
    for name, more, limit in (
        (f"{tenth} to {args.mib} MiB", _sharded(args), round(args.mib / tenth, 2)),
        (f"{args.workers} to {4 * args.workers} workers", wide, 1),
    ):
        yield f"{name}: time to protected, ratio", more.protect / small.protect, limit
        yield "  CPU time of the busiest worker, ratio", more.cpu / small.cpu, limit
        yield "  largest memory tier, ratio", more.tier_bytes / small.tier_bytes, limit
        yield "  largest sidecar, ratio", more.sidecar_bytes / small.sidecar_bytes, limit
