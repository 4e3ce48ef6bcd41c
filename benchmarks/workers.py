"""Runs worker pods as local processes, with a real etcd and real sidecars and launchers.

The benchmark takes the operator's place, and starts the ranks, which are forked from a process that
has imported their frameworks. That saves seconds on each of many short runs.
"""

import asyncio
import contextlib
import itertools
import multiprocessing
import os
import queue
import secrets
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import laststep
from laststep_common.protocol import messages
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.kv.interface import Snapshot
from laststep_store.schema import keys
from laststep_store.schema.record_cache import RecordCache
from laststep_store.schema.records import Attempt, Policy
from tests.support import children
from tests.support.etcd import Etcd, free_ports

FORKS = multiprocessing.get_context("forkserver")
PATIENCE_SECONDS = 90
_LAUNCHER = Path(laststep.__file__).with_name("launcher")


def preload(*modules):
    """Sets the ranks' environment, and has the fork server import these modules once."""
    os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", GLOO_SOCKET_IFNAME="lo")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    FORKS.set_forkserver_preload([__name__, *modules])


def start_jax():
    """Initializes JAX as a script without laststep does, with JAX's own preemption service."""
    import jax

    address = f"127.0.0.1:{os.environ['JAX_PORT']}"
    jax.distributed.initialize(
        address,
        int(os.environ["WORLD_SIZE"]),
        int(os.environ["RANK"]),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )


class Ranks(contextlib.AbstractContextManager):
    """Runs `function(send, *arguments)` in one process for each environment.

    The function passes values back to the benchmark by calling `send`.
    """

    def __init__(self, environments, function, *arguments):
        port, jax_port = free_ports(2)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "JAX_PORT": jax_port}
        shared["WORLD_SIZE"] = len(environments)
        self._queues = [FORKS.Queue() for _ in environments]
        self.processes = [
            FORKS.Process(
                target=_run,
                args=(shared | own | {"RANK": rank}, function, self._queues[rank], arguments),
                daemon=True,
            )
            for rank, own in enumerate(environments)
        ]
        for process in self.processes:
            process.start()

    def receive(self):
        """Waits for the next value from each rank, and returns the values in rank order."""
        return [self._next(results) for results in self._queues]

    def _next(self, results):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and all(each.is_alive() for each in self.processes):
            with contextlib.suppress(queue.Empty):
                return results.get(timeout=1)
        raise RuntimeError("a rank has died or hangs")

    def __exit__(self, *_):
        for process in reversed(self.processes):  # the others complain if rank 0 goes first
            process.kill()
        for process in self.processes:
            process.join()


def _run(environment, function, results, arguments):
    os.environ.update({name: str(value) for name, value in environment.items()})
    function(results.put, *arguments)
    time.sleep(PATIENCE_SECONDS)  # its peers may still need it


@dataclass
class Worker:
    """The processes and the socket that stand for one worker pod."""

    uid: str
    serial: int
    socket: Path
    sidecar: Popen
    launcher: Popen


class Job(contextlib.ExitStack):
    """Runs etcd and the workers of one job, and starts attempts as the operator would."""

    def __init__(self, workers, ranks_per_worker=1):
        super().__init__()
        self._size, self._ranks_per_worker = workers, ranks_per_worker
        self._numbers, self._serials = itertools.count(1), itertools.count()
        self._records = RecordCache(keys.JobKey("default", "benchmark"))

    def __enter__(self):
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            (self.folder / "checkpoints").mkdir()
            etcd = self.enter_context(Etcd(self.folder))
            ca = etcd.environ()["LASTSTEP_STORE_CA"]
            self._connection = Connection(tuple(etcd.endpoints), ca)
            self._call = self.enter_context(asyncio.Runner()).run
            self._store = self._call(EtcdStore(self._connection).__aenter__())
            self.callback(lambda: self._call(self._store.__aexit__()))
            self.workers = [self._start_worker(number) for number in range(self._size)]
            on_failure.pop_all()
        return self

    def _start_worker(self, number):
        serial = next(self._serials)
        uid = f"pod-{serial}"
        socket = self.folder / f"{uid}.socket"
        identity = {
            "LASTSTEP_NAMESPACE": "default",
            "LASTSTEP_JOB": "benchmark",
            "LASTSTEP_POD_UID": uid,
            "LASTSTEP_WORKER": str(number),
            **self._connection.to_environ(),
        }
        command, variables = self._sidecar_command(uid, serial)
        sidecar = self._spawn(command, socket, identity | variables)
        return Worker(uid, serial, socket, sidecar, self._start_launcher(uid, socket))

    def _policy(self):
        return Policy(path=str(self.folder / "checkpoints"), handover=True)

    def _sidecar_command(self, uid, serial):
        """Returns the arguments for Python that start a sidecar, and its further variables."""
        return ["-m", "laststep_sidecar", "run"], {}

    def _trainer_variables(self, uid):
        return {}

    def _start_launcher(self, uid, socket):
        # Its own child only waits, for as long as the launcher lives.
        command = ["-I", _LAUNCHER, "--", "sleep", "infinity"]
        return self._spawn(command, socket, self._trainer_variables(uid))

    def _spawn(self, arguments, socket, environment):
        environment = {**os.environ, **environment, messages.SOCKET_VARIABLE: str(socket)}
        process = children.spawn([sys.executable, *arguments], self.folder / "log", env=environment)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def replace_launcher(self, worker):
        """Restarts a worker's launcher, since a launcher starts no attempt after a SIGTERM."""
        worker.launcher.kill()
        worker.launcher.wait()
        worker.launcher = self._start_launcher(worker.uid, worker.socket)
        self._await(lambda reports: not reports[worker.uid].launcher.terminating)

    def begin_attempt(self):
        """Starts a new attempt, and returns the environment for each of its ranks."""
        return self._environments(self._record_attempt())

    def _record_attempt(self):
        attempt = Attempt(
            job_uid="benchmark",
            number=next(self._numbers),
            token=secrets.token_hex(8),
            stage="running",
            members=tuple(worker.uid for worker in self.workers),
            ranks_per_worker=self._ranks_per_worker,
            policy=self._policy(),
        )
        change = self._records.transaction().put(keys.ATTEMPT, attempt)
        self._call(change.put(keys.TOKEN, attempt.token.encode()).commit(self._store))
        return attempt

    def _environments(self, attempt):
        """Waits until the launchers have begun an attempt, and returns its ranks' environments."""

        def launched(reports):
            launchers = [report.launcher for report in reports.values() if report.launcher]
            return [each.token for each in launchers] == [attempt.token] * self._size

        self._await(launched)
        return [
            {messages.SOCKET_VARIABLE: worker.socket, messages.TOKEN_VARIABLE: attempt.token}
            | self._trainer_variables(worker.uid)
            for worker in self.workers
            for _ in range(self._ranks_per_worker)
        ]

    def reports(self):
        """Returns each worker's latest report from etcd, by pod UID."""
        self._records.apply(Snapshot(self._call(self._store.read(self._records.prefix))))
        return self._records.reports

    def _await(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition(self.reports()):
            if time.monotonic() > deadline:
                raise RuntimeError(f"the workers hang:\n{children.tail(self.folder / 'log')}")
            time.sleep(0.02)
