"""Runs a job whose pods have a memory tier and peers, and acts as its operator."""

import asyncio
import contextlib
import dataclasses
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workers
from benchmarks.paced.journal import Journal
from benchmarks.peers import link, workload
from laststep_common.formats import shared_memory
from laststep_sidecar.server import TICK_SECONDS
from laststep_sidecar.worker.copies.keeper import RESERVE_SECONDS
from laststep_store.schema import keys
from laststep_store.schema.records import Peer, Peers, Policy, Request
from tests.support import children
from tests.support.wait import until

# The sidecar's own entry point, with its two mounts at the paths that are given as arguments.
_SIDECAR = """
import sys
from laststep_common.protocol import messages
from laststep_sidecar import container
messages.MEMORY_FOLDER, messages.STAGING_FOLDER = sys.argv[1:]
container.run()
"""


def _rank(_send, *arguments):
    workload.train(*arguments)


class PeerJob(workers.Job):
    """A job of `size` workers with one rank each, which train `workload` with `arguments`."""

    def __init__(self, size, storage, *arguments, every_seconds=None):
        super().__init__(size)
        self._storage, self._arguments, self._every_seconds = storage, arguments, every_seconds
        self._ranks, self._leaving = None, None
        self._memory = Path(tempfile.mkdtemp(dir=shared_memory.SHARED_MEMORY))
        self.callback(shared_memory.clear, self._memory)

    def _policy(self):
        return Policy(self._storage.path, every_seconds=self._every_seconds, peer_copies="auto")

    def _sidecar_command(self, uid, serial):
        folders = self._memory / uid, self.folder / f"{uid}.staging"
        for folder in folders:
            folder.mkdir()
        variables = self._storage.environ() | {"LASTSTEP_POD_IP": link.address(serial)}
        return ["-c", _SIDECAR, *folders], variables

    def _trainer_variables(self, uid):
        return {shared_memory.FOLDER_VARIABLE: str(self._memory / uid)}

    @property
    def journal(self):
        return Journal(self.folder)

    def train(self):
        """Starts an attempt, and returns once its ranks train and have allocated their memory.

        The result is the seconds from the attempt's record until every pod had the verified files
        to resume. The ranks start only then, since on a cluster they would have cores of their own.
        """
        self._await_pods()
        self._commit(self._listing_peers())
        began, attempt = time.time(), self._record_attempt()
        ready = self.first(lambda records: records.checkpoint_state.ready and time.time())
        environments = self._environments(attempt)
        self._ranks = workers.Ranks(environments, _rank, self.folder, *self._arguments)
        self.enter_context(self._ranks)
        until(lambda: len(self.journal.steps(began)) >= 2, workers.PATIENCE_SECONDS)
        if not self._every_seconds:
            until(self._is_idle, workers.PATIENCE_SECONDS)
        return ready - began

    def _await_pods(self):
        def is_up(report):
            return report and report.listener and report.launcher

        self._await(lambda reports: all(is_up(reports.get(each.uid)) for each in self.workers))

    def _is_idle(self):
        ranks = [psutil.Process(each.pid) for each in self._ranks.processes]
        before, held = _cpu_seconds(ranks), shared_memory.size_of(self._memory)
        time.sleep(0.3)
        is_quiet = _cpu_seconds(ranks) - before < 0.03 * len(ranks)
        return is_quiet and held == shared_memory.size_of(self._memory)

    def save_once(self):
        """Makes a save, and returns once it is committed and the pods are idle again."""
        with self._storage.unthrottled():
            self.request_save()
            self.first(lambda records: records.checkpoint_state.tidied == 1)
        time.sleep(RESERVE_SECONDS + 2 * TICK_SECONDS)
        until(self._is_idle, workers.PATIENCE_SECONDS)

    def request_save(self, notice_for=None):
        """Asks for a save. With `notice_for`, that worker is leaving, and the ranks then exit."""
        self._leaving, token = notice_for, self._records.attempt.token
        request = Request(str(now := time.time()), "manual", token, since=now)
        if notice_for is not None:
            request = dataclasses.replace(request, reason="preemption", interrupts=True)
        self._commit(self._listing_peers().put(keys.REQUESTS + "save", request))

    def replace(self, number):
        """Ends the attempt, takes a worker away with all that it holds, and starts a new one."""
        lost, self._leaving = self.workers[number], None
        self._ranks.__exit__()
        for process in lost.sidecar, lost.launcher:
            process.kill()
            process.wait()
        shared_memory.clear(self._memory / lost.uid)
        ended = dataclasses.replace(self._records.attempt, stage="ended")
        change = self._records.transaction().put(keys.ATTEMPT, ended)
        for key in keys.TOKEN, keys.REQUESTS + "save", keys.REPORTS + lost.uid:
            change.delete(key)
        self._commit(change)
        self.workers[number] = self._start_worker(number)
        self._await_pods()

    def first(self, condition):
        """Watches the job's records, and returns the first true value of `condition(records)`."""

        async def watch():
            async with (
                asyncio.timeout(workers.PATIENCE_SECONDS),
                contextlib.aclosing(self._store.watch(self._records.prefix)) as updates,
            ):
                async for update in updates:
                    self._records.apply(update)
                    if self._records.checkpoint_state and (value := condition(self._records)):
                        return value
            raise RuntimeError("the watch has ended")

        try:
            return self._call(watch())
        except TimeoutError:
            raise RuntimeError(f"the job hangs:\n{children.tail(self.folder / 'log')}") from None

    def cpu_seconds(self):
        """Returns the CPU time that each worker's rank, launcher and sidecar have used so far."""
        pods = zip(self.workers, self._ranks.processes, strict=True)
        return [
            _cpu_seconds(psutil.Process(each.pid) for each in (pod.sidecar, pod.launcher, rank))
            for pod, rank in pods
        ]

    def memory_bytes(self):
        """Returns the size of the largest memory tier, and the most that any sidecar has used."""
        tiers = (shared_memory.size_of(self._memory / each.uid) for each in self.workers)
        statuses = (Path(f"/proc/{each.sidecar.pid}/status").read_text() for each in self.workers)
        return max(tiers), max(int(s.partition("VmHWM:")[2].split()[0]) << 10 for s in statuses)

    def _listing_peers(self):
        """Returns a transaction that lists the pods, each on a node of its own."""
        reports, pods = self.reports(), []
        for number, each in enumerate(self.workers):
            host, listener = link.address(each.serial), reports[each.uid].listener
            place = (each.uid, number, f"node-{each.serial}", host, listener.port, listener.key)
            pods.append(Peer(*place, leaving=number == self._leaving))
        return self._records.transaction().put(keys.PEERS, Peers(tuple(pods)))

    def _commit(self, change):
        self._call(change.commit(self._store))


def _cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)
