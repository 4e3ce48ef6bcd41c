"""Runs an etcd watch or a TCP relay on a background thread, for synchronous tests."""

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
    """A thread-safe view of a job's records in etcd, which a watch keeps current."""

    def __init__(self, job):
        self._record_cache = RecordCache(job)
        self._changed = threading.Condition()

    def read(self, predicate):
        """Returns the result of calling `predicate` with the current RecordCache."""
        with self._changed:
            return predicate(self._record_cache)

    def wait_for(self, predicate, timeout):
        """Waits until `predicate` returns a true value or time runs out, and returns the value."""
        with self._changed:
            return self._changed.wait_for(lambda: predicate(self._record_cache), timeout)

    async def follow(self, connection):
        async with EtcdStore(connection) as store:
            async for update in store.watch(self._record_cache.prefix):
                with self._changed:
                    self._record_cache.apply(update)
                    self._changed.notify_all()


@contextlib.contextmanager
def watching(job):
    """Yields a job's Records, and keeps them current during the block."""
    records = Records(JobKey(job.cluster.namespace, job.name))
    with _loop() as loop:
        connection = Connection.from_environ(job.cluster.store.environ())
        asyncio.run_coroutine_threadsafe(records.follow(connection), loop)
        assert records.wait_for(lambda record_cache: record_cache.connected, job.cluster.patience)
        yield records


@contextlib.contextmanager
def relayed(kubeconfig, copy):
    """Copies a kubeconfig to go through a relay, and yields a function that mutes the relay."""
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
    """Yields an event loop that runs on its own thread, and cancels its tasks afterwards."""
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
