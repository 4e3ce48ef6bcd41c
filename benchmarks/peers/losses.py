"""Counts the bytes that a restart reads from the storage, after a node is lost without notice."""

import math

from benchmarks.peers import storage
from benchmarks.peers.job import PeerJob


def bytes_read(args, mib, is_durable):
    rate = math.inf if is_durable else mib / 60

    def is_safe(records):
        state, reports = records.checkpoint_state, records.member_reports()
        is_copied = sum(len(report.copies or ()) for report in reports) == 2 * args.workers
        return is_copied and (state.last if is_durable else state.protected)

    with storage.bucket(args.dir, rate) as bucket, PeerJob(args.workers, bucket, mib) as job:
        job.train()
        job.request_save()
        job.first(is_safe)
        bucket.read.clear()
        job.replace(0)  # the coordinator
        job.train()
        if len(job.journal.entries("load")) != args.workers:
            raise RuntimeError("the job has not resumed its save")
        return bucket.read


def reads(args):
    for name, is_durable in ("protected", False), ("durable", True):
        read = bytes_read(args, max(args.mib // 8, 1), is_durable)
        yield f"Bytes of data from storage after a loss, {name} save", read["data"], 0
        yield "  bytes of listings and manifests, with HTTP headers", read["metadata"], None
