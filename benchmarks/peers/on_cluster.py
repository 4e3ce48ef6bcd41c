"""Measures lost steps and the handover's pause, with the real operator on process nodes."""

import contextlib
import functools
import statistics
import time

from benchmarks import handover
from benchmarks.paced.journal import repeated
from benchmarks.paced.on_laststep import OnLaststep, installed_cluster
from benchmarks.peers import storage

NOTICE_SECONDS = 10


def _job(cluster, name, args, bucket, direct=False):
    return OnLaststep(
        cluster,
        name,
        _mib(args),
        replacement_seconds=0,
        script="benchmarks.peers.workload",
        variables=bucket.environ(direct),
        checkpoint={"path": bucket.path, "every": "never"},
    )


def _mib(args):
    return max(args.mib // 4, 1)


@functools.cache
def _cluster(stack, parent):
    return stack.enter_context(installed_cluster(parent))


def _steps_lost(job, outage):
    """Gives a node a notice, powers it off at the deadline, and counts the steps run twice."""
    job.choose(1)
    with outage:
        job.warn(NOTICE_SECONDS)
        time.sleep(NOTICE_SECONDS)
        job.lose()
    first, lost_at = job.journal.steps()[0].attempt, time.time()
    job.until(lambda: any(step.attempt != first for step in job.journal.steps(lost_at)))
    steps = job.journal.steps()
    job.recycle()
    resumed = min(step.count for step in steps if step.attempt != first) - 1
    return max(repeated(steps), max(s.count for s in steps if s.attempt == first) - resumed)


def lost(args):
    cluster = _cluster(args.stack, args.dir)
    # At this rate, the leaving worker's share alone would need ten times the notice.
    rate = _mib(args) / (10 * NOTICE_SECONDS)
    with storage.bucket(args.dir, rate) as bucket, _job(cluster, "slow", args, bucket) as job:
        count = _steps_lost(job, contextlib.nullcontext())
    yield "Steps lost at a notice, storage 10 times too slow", count, 0
    with storage.bucket(args.dir) as bucket, _job(cluster, "off", args, bucket) as job:
        count = _steps_lost(job, bucket.turned_off())
    yield "Steps lost at a notice, storage off until the node is gone", count, 0


def pause(args):
    cluster, medians = _cluster(args.stack, args.dir), {}
    for name in "fast", "throttled":
        with (
            storage.bucket(args.dir) as bucket,
            _job(cluster, name, args, bucket, direct=name == "fast") as job,
        ):
            pauses = [handover.drain(job, number % 2).pause for number in range(args.rounds)]
        print(f"Pauses with {name} storage, in s: {', '.join(f'{each:.2f}' for each in pauses)}")
        medians[name] = statistics.median(pauses)
        yield f"Handover pause, {_mib(args)} MiB a worker, {name} storage, s", medians[name], None
    yield "  throttled / fast", medians["throttled"] / medians["fast"], 1.2
