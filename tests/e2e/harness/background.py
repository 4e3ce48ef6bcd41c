"""Asynchronous parts for synchronous tests: a view of a job's records, and a relay."""

import asyncio
import concurrent.futures
import contextlib
import json
import threading

from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.connection import Connection
from laststep_store.schema.keys import JobKey
from laststep_store.schema.record_cache import RecordCache
from tests.support.relay import Relay


class Records:
    """A job's records in the store, as of the last change."""

    def __init__(self, job):
        self._record_cache = RecordCache(job)
        self._changed = threading.Condition()

    def read(self, question):
        with self._changed:
            return question(self._record_cache)

    def wait_for(self, question, timeout):
        """The first true answer, or a false one if time runs out."""
        with self._changed:
            return self._changed.wait_for(lambda: question(self._record_cache), timeout)

    async def follow(self, connection):
        async with EtcdStore(connection) as store:
            async for update in store.watch(self._record_cache.prefix):
                with self._changed:
                    self._record_cache.apply(update)
                    self._changed.notify_all()


@contextlib.contextmanager
def watching(job):
    records = Records(JobKey(job.cluster.namespace, job.name))
    with _loop() as loop:
        connection = Connection.from_environ(job.cluster.store.environ())
        asyncio.run_coroutine_threadsafe(records.follow(connection), loop)
        assert records.wait_for(lambda record_cache: record_cache.connected, job.cluster.patience)
        yield records


@contextlib.contextmanager
def relayed(kubeconfig, copy):
    """Write a copy of a kubeconfig that goes through a relay. Yields what mutes that."""
    config = json.loads(kubeconfig.read_text())
    server = config["clusters"][0]["cluster"]
    relay = Relay(server["server"])
    with _loop() as loop:
        asyncio.run_coroutine_threadsafe(relay.__aenter__(), loop).result()
        server["server"] = relay.url
        copy.write_text(json.dumps(config))
        try:
            yield lambda: loop.call_soon_threadsafe(relay.mute)
        finally:
            asyncio.run_coroutine_threadsafe(relay.__aexit__(), loop).result()


@contextlib.contextmanager
def _loop():
    """An event loop on a thread of its own. Its tasks are cancelled at the end."""
    started, done = concurrent.futures.Future(), asyncio.Event()

    async def serve():
        started.set_result(asyncio.get_running_loop())
        await done.wait()

    thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        started.result().call_soon_threadsafe(done.set)
        thread.join(10)
