import asyncio
import contextlib
import json

import pytest

from laststep_store.kv.etcd import client
from laststep_store.kv.etcd.auth import Tenants
from laststep_store.kv.etcd.gateway import MemberFailed, _parse, encode
from laststep_store.kv.etcd.quota import reclaim_space
from laststep_store.kv.interface import Changes, Delete, Outage, Put, Snapshot, StoreUnavailable
from tests.store.helpers import connect, next_snapshot, put, take, watching
from tests.support.etcd import Etcd, write_certificates
from tests.support.relay import Relay


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.fixture(scope="module")
def three_members(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("three"), members=3) as etcd:
        yield etcd


@pytest.fixture
def trio(three_members):
    yield three_members
    three_members.thaw()
    three_members.start()


@contextlib.asynccontextmanager
async def connected_to(etcd, *endpoints, **changes):
    """A store that tries these endpoints in this order."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("random.sample", lambda items, _: list(items))
        store = await connect(etcd, endpoints=endpoints, **changes).__aenter__()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_exit(store)
        yield store


async def until_seen(updates, key, value):
    while getattr(await take(updates), "values", {}).get(key) != value:
        pass


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("role", ["leader", "follower"])
async def test_calls_and_watches_outlast_the_loss_of_the_etcd_member_in_use(trio, fault, role):
    victim = (trio.leader() + (role == "follower")) % 3
    key = f"/{fault}/{role}"
    order = trio.endpoints[victim:] + trio.endpoints[:victim]
    async with connected_to(trio, *order) as store, watching(store, key) as updates:
        await Tenants(store.gateway).enable_auth()
        lease = await store.grant(60)
        assert await take(updates) == Snapshot({})
        getattr(trio, fault)(victim)
        if role == "follower":
            assert await store.transact({}, [Put(key, b"1")])
        else:
            await put(store, key, b"1")
        assert isinstance(await take(updates), Outage)
        assert await next_snapshot(updates) == {key: b"1"}
        assert await store.renew(lease)
        await put(store, key, b"2")
        await until_seen(updates, key, b"2")


async def test_a_leader_change_loses_no_event(trio):
    leader = trio.leader()
    others = [url for member, url in enumerate(trio.endpoints) if member != leader]
    async with connected_to(trio, *others) as store, watching(store, "/change") as updates:
        await take(updates)
        trio.kill(leader)
        await put(store, "/change", b"1")
        await until_seen(updates, "/change", b"1")
        assert trio.leader() != leader


async def test_a_member_without_a_leader_is_an_outage(trio):
    async with connected_to(trio, trio.endpoints[0]) as store, watching(store, "/q") as updates:
        await take(updates)
        trio.kill(1, 2)
        assert isinstance(await take(updates), Outage)
        async with asyncio.timeout(60):
            while True:
                with pytest.raises(StoreUnavailable) as caught:
                    await store.read("/q")
                if "no leader" in str(caught.value):
                    break
        trio.start()
        assert await next_snapshot(updates) == {}


async def test_a_transaction_whose_answer_is_lost_is_not_a_lost_race(etcd):
    [direct] = etcd.endpoints
    async with Relay(direct) as relay, connected_to(etcd, relay.url, direct) as store:
        await store.read("/")
        relay.mute()
        with pytest.raises(StoreUnavailable, match="while it had the transaction"):
            await store.transact({"/a": None}, [Put("/a", b"1")])
        assert await store.read("/") == {"/a": b"1"}
        assert not await store.transact({"/a": None}, [Put("/a", b"2")])


@pytest.mark.parametrize(("write", "left"), [(Put("/a", b"2"), {"/a": b"2"}), (Delete("/a"), {})])
async def test_a_silent_watch_on_a_healthy_member_is_noticed(etcd, write, left):
    async with (
        Relay(etcd.endpoints[0]) as relay,
        connected_to(etcd, relay.url) as store,
        watching(store, "/") as updates,
    ):
        await put(store, "/a", b"1")
        await take(updates)
        relay.mute()
        await store.transact({}, [write])
        assert await take(updates) == Outage("the watch has gone silent")
        assert await take(updates) == Snapshot(left)


@pytest.mark.parametrize("page_keys", [1, 1000])
async def test_a_quiet_watch_is_not_an_outage(etcd, monkeypatch, page_keys):
    monkeypatch.setattr(client, "QUIET_SECONDS", 0.3)
    monkeypatch.setattr(client, "PAGE_KEYS", page_keys)
    async with connect(etcd) as store, watching(store, "/in/") as updates:
        await store.transact({}, [Put("/in/a", b""), Put("/in/b", b"")])
        await take(updates)
        await store.transact({}, [Delete("/in/a"), Put("/in/b", b"2"), Put("/in/c", b"")])
        await take(updates)
        verdicts = asyncio.Queue()
        is_behind = store._is_behind

        async def spy(*arguments):
            verdicts.put_nowait(behind := await is_behind(*arguments))
            return behind

        monkeypatch.setattr(store, "_is_behind", spy)
        update = asyncio.create_task(take(updates))
        for _ in range(2):
            assert await verdicts.get() is False
            await put(store, "/out", b"")
        await put(store, "/in/d", b"")
        assert await update == Changes({"/in/d": b""})


async def test_pages_are_of_one_revision(etcd, monkeypatch):
    monkeypatch.setattr(client, "PAGE_KEYS", 2)
    before = {f"/{n}": b"old" for n in range(5)}
    async with connect(etcd) as store, connect(etcd) as writer:
        await store.transact({}, [Put(*item) for item in before.items()])
        call = store.gateway.call

        async def call_then_write(*arguments):
            reply = await call(*arguments)
            await writer.transact({}, [Put("/4", b"new"), Delete("/3")])
            return reply

        monkeypatch.setattr(store.gateway, "call", call_then_write)
        assert await store.read("/") == before
        assert (await writer.read("/"))["/4"] == b"new"


async def test_a_compacted_watch_starts_over(etcd, monkeypatch):
    async with connect(etcd) as store, watching(store, "/") as updates:
        read = store._read

        async def read_then_compact(prefix):
            monkeypatch.undo()
            result = await read(prefix)
            for value in (b"1", b"2", b"3"):
                await put(store, "/a", value)
            reply = await store.gateway.call("kv/range", {"key": encode("/a")})
            await store.gateway.call(
                "kv/compaction", {"revision": reply.body["header"]["revision"]}
            )
            return result

        monkeypatch.setattr(store, "_read", read_then_compact)
        assert await take(updates) == Snapshot({})
        assert await take(updates) == Outage("etcd ended the watch: compacted")
        assert await take(updates) == Snapshot({"/a": b"3"})


async def test_an_expired_token_is_replaced(tmp_path):
    with Etcd(tmp_path, flags=["--auth-token-ttl=1"]) as etcd:
        async with connect(etcd) as store:
            await Tenants(store.gateway).enable_auth()
            await put(store, "/a", b"1")
            first = store.gateway._token
            async with asyncio.timeout(60):
                while store.gateway._token == first:
                    await asyncio.sleep(2.5)  # Each use prolongs it, so there is nothing to poll.
                    assert await store.transact({"/a": b"1"}, [Put("/b", b"1")])


async def test_a_full_store_refuses_until_its_space_is_reclaimed(tmp_path):
    with Etcd(tmp_path, flags=[f"--quota-backend-bytes={4 << 20}"]) as etcd:
        async with connect(etcd) as store:
            await Tenants(store.gateway).enable_auth()
            assert not await reclaim_space(store.gateway)
            with pytest.raises(StoreUnavailable, match="space exceeded"):
                for _ in range(1000):
                    await store.transact({}, [Put("/big", bytes(200_000))])
            with pytest.raises(StoreUnavailable, match="space exceeded"):
                await store.transact({}, [Put("/small", b"1")])
            assert await reclaim_space(store.gateway)
            assert await store.transact({}, [Put("/small", b"1")])
            assert set(await store.read("/")) == {"/big", "/small"}


async def test_a_wiped_store_gives_an_empty_snapshot(etcd):
    async with connect(etcd) as store, watching(store, "/") as updates:
        await Tenants(store.gateway).enable_auth()
        lease = await store.grant(60)
        await put(store, "/a", b"1")
        await take(updates)
        etcd.wipe()
        assert isinstance(await take(updates), Outage)
        assert await next_snapshot(updates) == {}
        assert not await store.renew(lease)
        await put(store, "/b", b"1")
        assert await take(updates) == Changes({"/b": b"1"})


async def test_a_token_from_before_a_restore_does_not_hang_for_ever(etcd):
    async with connect(etcd) as first:
        await Tenants(first.gateway).enable_auth()
        await put(first, "/a", b"old")
        snapshot = etcd.snapshot()
        for _ in range(50):
            await put(first, "/a", b"new")
    async with connect(etcd) as store:
        await store.read("/")
        etcd.restore(snapshot)
        async with watching(store, "/") as updates:
            assert await next_snapshot(updates) == {"/a": b"old"}


async def test_refusals_name_their_cause(etcd, tmp_path):
    write_certificates(tmp_path)
    async with connect(etcd, ca=(tmp_path / "ca.crt").read_text()) as store:
        with pytest.raises(StoreUnavailable, match="certificate verify failed"):
            await store.read("/")
    async with connect(etcd) as store:
        await Tenants(store.gateway).enable_auth()
    async with connect(etcd, password="wrong") as store, watching(store, "/") as updates:
        assert "invalid user ID or password" in (await take(updates)).cause


async def test_a_client_certificate_is_presented(tmp_path):
    files = tmp_path / "laststep-etcd"
    with Etcd(tmp_path, flags=["--client-cert-auth", f"--trusted-ca-file={files}/ca.crt"]) as etcd:
        async with connect(etcd) as store:
            with pytest.raises(StoreUnavailable):
                await store.read("/")
        cert, key = ((files / name).read_text() for name in ("member.crt", "member.key"))
        async with connect(etcd, cert=cert, key=key) as store:
            await Tenants(store.gateway).enable_auth()
            assert await store.transact({}, [Put("/a", b"1")])


async def test_a_learner_is_passed_over(etcd):
    learner = await asyncio.to_thread(etcd.add_learner)
    async with connected_to(etcd, learner, etcd.endpoints[0], username="", password="") as store:
        assert await store.transact({"/a": b"other"}, [Put("/a", b"1")]) is False


@pytest.mark.parametrize(
    ("code", "text"), [(9, "rpc not supported for learner"), (8, "too many requests")]
)
def test_a_members_own_refusal_is_passed_over_under_the_codes_of_etcd_3_6(code, text):
    error = {"code": code, "message": f"etcdserver: {text}"}
    for answer in error, {"error": error}:
        with pytest.raises(MemberFailed) as raised:
            _parse(json.dumps(answer).encode())
        assert not raised.value.maybe_applied
