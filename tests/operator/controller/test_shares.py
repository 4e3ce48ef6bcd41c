"""Each namespace's share of a real etcd, whose quota is small."""

import asyncio
import contextlib

import pytest

from laststep_operator.controller.store import shares
from laststep_operator.controller.store.access import StoreAccess
from laststep_operator.controller.store.record_caches import RecordCaches
from laststep_operator.controller.store.shares import BUNDLED_WINDOW_SECONDS
from laststep_store.kv.etcd import client
from laststep_store.kv.etcd.auth import Tenants
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.gateway import MemberFailed
from laststep_store.kv.etcd.usage import DEFAULT_QUOTA_BYTES, Share, Usage
from laststep_store.kv.interface import MAX_VALUE_BYTES, Changes, Put, Snapshot, StoreUnavailable
from laststep_store.schema.keys import ROOT, JobKey, namespace_prefix
from tests.operator.controller.helpers import eventually, running
from tests.store.helpers import connect, put
from tests.support.etcd import Etcd

QUOTA = 8 << 20
VALUE = bytes(100 << 10)
NOISY, QUIET = JobKey("team", "gpt"), JobKey("team-b", "gpt")


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path, flags=[f"--quota-backend-bytes={QUOTA}"]) as etcd:
        yield etcd


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for name in "CHECK_SECONDS", "LEASE_CHECK_SECONDS":
        monkeypatch.setattr(shares, name, 0.05)
    monkeypatch.setattr(shares, "KEPT_HISTORY_SECONDS", 0)
    # A test ends a stop by lowering these.
    monkeypatch.setattr(shares, "MIN_STOP_SECONDS", 3600)
    monkeypatch.setattr(shares, "BUNDLED_WINDOW_SECONDS", 3600)


class Operator:
    """The operator's parts that tend the store, and a client for each of two namespaces."""

    def __init__(self, root, noisy, quiet):
        self.root, self.noisy, self.quiet = root, noisy, quiet
        self.jobs = {NOISY, QUIET}
        self.record_caches = RecordCaches(root, lambda *_: None, lambda: None)
        self.access = StoreAccess(None, root.gateway, self.record_caches, manages_store=True)
        self.shares = shares.ShareEnforcer(
            root, self.record_caches, self.access, lambda: self.jobs, QUOTA, True
        )

    async def await_stop(self):
        """Returns why the noisy namespace was stopped, after checking that only it was."""

        async def is_refused():
            return not await can_write(self.noisy, NOISY)

        await eventually(is_refused)
        await self.access._grant(NOISY.namespace)
        assert await is_refused() and await can_write(self.quiet, QUIET)
        assert [self.record_caches.of(key).connected for key in (NOISY, QUIET)] == [False, True]
        return self.record_caches.stopped[NOISY.namespace]

    async def await_recovery(self):
        await eventually(lambda: self.record_caches.of(NOISY).connected)
        assert await can_write(self.noisy, NOISY)


async def can_write(store, job):
    with contextlib.suppress(StoreUnavailable):
        return await store.transact({}, [Put(job.prefix + "token", b"1")])
    return False


@contextlib.asynccontextmanager
async def operating(etcd):
    async with connect(etcd) as root:
        tenants = Tenants(root.gateway)
        await tenants.enable_auth()
        for job in NOISY, QUIET:
            await tenants.ensure(job.namespace)
        async with (
            EtcdStore(tenants.connection(NOISY.namespace)) as noisy,
            EtcdStore(tenants.connection(QUIET.namespace)) as quiet,
        ):
            operator = Operator(root, noisy, quiet)
            async with running(operator.record_caches.run(), operator.shares.run()) as tasks:
                await eventually(lambda: operator.shares._passed)
                yield operator
                assert not any(task.done() for task in tasks)


async def test_a_namespace_that_holds_too_much_is_stopped_until_the_job_is_deleted(
    etcd, monkeypatch, caplog
):
    monkeypatch.setattr(shares, "MIN_STOP_SECONDS", 0)
    small = JobKey(NOISY.namespace, "gpt-small")
    strays = [namespace_prefix(NOISY.namespace) + name for name in ("a", "gpt", "gpt0", "z/\udcff")]
    async with operating(etcd) as operator:
        operator.jobs.add(small)
        writes = [Put(key, b"") for key in [*strays, small.prefix + "tally"]]
        writes += [Put(f"{NOISY.prefix}reports/{n}", VALUE) for n in range(11)]
        assert await operator.noisy.transact({}, writes)

        why = await operator.await_stop()
        assert "the namespace team holds more than its share of the store (1 MiB)" in why
        assert why.endswith("The job with the largest records is gpt") and why in caplog.text
        sizes = operator.record_caches.usage.sizes
        await eventually(lambda: not sizes(NOISY.namespace).keys() & strays)
        assert len(await operator.root.read(NOISY.prefix + "reports/")) == 11

        operator.jobs.remove(NOISY)
        await operator.await_recovery()
        left = {small.prefix + "tally", NOISY.prefix + "token", QUIET.prefix + "token"}
        assert (await operator.root.read(ROOT)).keys() == left


async def test_a_namespace_that_rewrites_one_key_too_often_is_stopped_for_a_while(
    etcd, monkeypatch
):
    async with operating(etcd) as operator:
        with contextlib.suppress(StoreUnavailable):
            for _ in range(21):
                await operator.noisy.transact({}, [Put(NOISY.prefix + "steps/0", VALUE)])
        assert "the namespace team wrote more than its share" in await operator.await_stop()

        monkeypatch.setattr(shares, "MIN_STOP_SECONDS", 0)
        operator.shares._share = Share.of_quota(QUOTA, window_seconds=0.1)
        await operator.await_recovery()
        assert await operator.noisy.read(NOISY.prefix + "steps/") == {
            NOISY.prefix + "steps/0": VALUE
        }


async def test_writes_within_the_share_can_add_up_to_more_than_the_quota(etcd, monkeypatch):
    monkeypatch.setattr(shares, "BUNDLED_WINDOW_SECONDS", 0.01)
    async with operating(etcd) as operator:
        usage, key = operator.record_caches.usage, NOISY.prefix + "steps/0"
        while usage.total_written < 2 * QUOTA:
            goal = usage.total_written + 7 * len(VALUE)
            for _ in range(7):
                assert await operator.noisy.transact({}, [Put(key, VALUE)])
            await eventually(lambda goal=goal: operator.shares._written_at_compaction > goal - 6e5)
        assert not operator.record_caches.stopped


async def test_leases_without_a_key_are_revoked_and_the_others_stay(etcd):
    async with operating(etcd) as operator:
        used = await operator.quiet.grant(3600)
        assert await operator.quiet.transact({}, [Put(QUIET.prefix + "alive/a", b"1", used)])
        await eventually(lambda: operator.record_caches.usage.key_count)
        # On a busy machine, 100 TLS handshakes at once would outlast the client's connect timeout.
        for _ in range(10):
            await asyncio.gather(*(operator.noisy.grant(3600) for _ in range(10)))

        async def only_one_is_left():
            reply = await operator.root.gateway.call("lease/leases", {})
            return reply.body["leases"] == [{"ID": str(used)}]

        await eventually(only_one_is_left)


async def test_large_values_do_not_keep_the_operator_from_reading_the_store(etcd, monkeypatch):
    monkeypatch.setattr(client, "SHORT_PAGE_KEYS", 2)
    values = {f"/{n}": b"" if n < 3 else VALUE for n in range(9)}
    async with connect(etcd) as store:
        for item in values.items():
            await put(store, *item)
        call = store.gateway.call

        async def time_out_if_large(path, request):
            reply = await call(path, request)
            if len(str(reply.body)) > 3 * len(VALUE):
                raise MemberFailed("no answer")
            return reply

        monkeypatch.setattr(store.gateway, "call", time_out_if_large)
        assert await store.read("/") == values


def test_the_largest_jobs_stay_within_the_default_share():
    """32 workers rewrite the largest report every second, beside 10,000 finished jobs."""
    share, usage = Share.of_quota(DEFAULT_QUOTA_BYTES, BUNDLED_WINDOW_SECONDS), Usage()
    report, commit = bytes(MAX_VALUE_BYTES), bytes(1024)
    finished = {f"{ROOT}team/{n}/commits/{m}": commit for n in range(10_000) for m in range(8)}
    usage.apply(Snapshot(finished | {f"{NOISY.prefix}commits/{n}": commit for n in range(2000)}))
    for second in range(30):
        usage.apply(Changes({f"{NOISY.prefix}reports/{n}": report for n in range(32)}))
        written = usage.advance(second, share.window_seconds)["team"]
        assert shares.excess("team", usage.stored["team"], written, share) is None
    assert written > 320 << 20
