"""Runs the sidecar as a container: set up from the environment, and stopped by SIGTERM."""

import asyncio
import os
import signal
import time
from pathlib import Path

from laststep_common.formats import compile_cache
from laststep_common.protocol import messages
from laststep_sidecar.app import Sidecar
from laststep_sidecar.coordinator.warning_log import WarningLog
from laststep_sidecar.server import Service
from laststep_sidecar.storage.locations import open_pod_tiers, open_repository
from laststep_sidecar.worker.state import Identity
from laststep_store import logs
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.schema.keys import JobKey


def run() -> None:
    """Serves this pod's launcher and ranks until a SIGTERM has come and the launcher has exited."""
    logs.configure("laststep_sidecar")
    asyncio.run(_serve())


async def _serve() -> None:
    job = JobKey(os.environ["LASTSTEP_NAMESPACE"], os.environ["LASTSTEP_JOB"])
    identity = Identity(os.environ["LASTSTEP_POD_UID"], int(os.environ["LASTSTEP_WORKER"]))
    memory = messages.MEMORY_FOLDER if Path(messages.MEMORY_FOLDER).is_dir() else None
    tiers = open_pod_tiers(messages.STAGING_FOLDER, memory)
    async with EtcdStore(Connection.from_environ()) as store:
        sidecar = Sidecar(job, identity, store, time, open_repository, tiers)
        logs.add_context_fields(lambda: _log_fields(sidecar))
        sidecar.tasks["log"] = WarningLog(sidecar.context).log_new_problems
        socket_path = Path(os.environ[messages.SOCKET_VARIABLE])
        address, caches = os.environ.get("LASTSTEP_POD_IP"), compile_cache.folder(os.environ)
        service = Service(sidecar, socket_path, address, caches)
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        async with asyncio.TaskGroup() as tasks:
            serving = tasks.create_task(service.run())
            await terminated.wait()
            # The kubelet sends SIGTERM after the trainer has exited, but a machine that shuts
            # down sends it to all at once. The launcher then stays until the save is committed.
            await service.launcher_gone()
            await service.uploads_done()
            # The lease is left to lapse: by then the pod's status says why the worker went.
            serving.cancel()


def _log_fields(sidecar: Sidecar) -> dict[str, object]:
    """Returns the fields that every log line of this sidecar carries."""
    worker, rounds = sidecar.worker, sidecar.worker.records.rounds
    return {
        "job": str(sidecar.context.job),
        "worker": worker.number,
        "attempt": worker.attempt.number if worker.attempt else None,
        "round": rounds.closed + 1 if rounds and rounds.open else None,
    }
