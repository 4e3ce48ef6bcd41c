import pytest

from laststep_store.kv.etcd.auth import Tenants
from laststep_store.kv.etcd.client import EtcdStore
from laststep_store.kv.etcd.gateway import prefix_range
from laststep_store.kv.interface import Changes, Delete, Outage, Put, StoreUnavailable
from laststep_store.schema.keys import ROOT, namespace_prefix
from tests.store.helpers import connect, next_snapshot, put, take, watching
from tests.support.etcd import Etcd

# One name is a prefix of the other.
OWN, OTHER = namespace_prefix("team"), namespace_prefix("team-b")


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


async def admit(operator):
    tenants = Tenants(operator.gateway)
    await tenants.enable_auth()
    await tenants.ensure("team")
    return EtcdStore(tenants.connection("team"))


async def test_a_namespace_reaches_only_its_own_keys(etcd):
    async with connect(etcd) as operator, await admit(operator) as tenant:
        await put(operator, OTHER + "a", b"secret")
        async with watching(tenant, OWN) as updates:
            await take(updates)
            assert await tenant.transact({}, [Put(OWN + "a", b"1", await tenant.grant(60))])
            assert await take(updates) == Changes({OWN + "a": b"1"})

        for prefix in (OTHER, ROOT, OWN.rstrip("/")):
            for attempt in (
                tenant.read(prefix),
                tenant.transact({}, [Put(prefix + "a", b"mine")]),
                tenant.transact({}, [Delete(prefix, prefix=True)]),
                tenant.transact({prefix + "a": b"secret"}, []),
            ):
                with pytest.raises(StoreUnavailable, match="permission denied"):
                    await attempt
            # `watch` reads first, so ask etcd for the bare watch too.
            request = {"create_request": prefix_range(prefix) | {"start_revision": "1"}}
            async with tenant.gateway.stream(etcd.endpoints[0], "watch", request) as stream:
                assert "permission denied" in (await stream.next(60))["cancel_reason"]
        assert await operator.read(OTHER) == {OTHER + "a": b"secret"}

    async with connect(etcd, username="", password="") as anonymous:
        with pytest.raises(StoreUnavailable, match="user name is empty"):
            await anonymous.read(OTHER)


async def test_a_restarted_operator_derives_the_same_password_and_logs_nobody_out(etcd):
    async with connect(etcd) as operator, await admit(operator) as tenant:
        await tenant.read(OWN)
        token = tenant.gateway._token
        async with connect(etcd) as restarted:
            await admit(restarted)
        await tenant.read(OWN)
        assert tenant.gateway._token == token
        tenants = Tenants(operator.gateway)
        passwords = {tenants.connection(name).password for name in ("team", "team-b")}
        assert len(passwords | {etcd.password}) == 3


async def test_a_new_root_password_reaches_the_tenants(etcd):
    async with connect(etcd) as operator:
        await admit(operator)
        await operator.gateway.call("auth/user/changepw", {"name": "root", "password": "new"})
    async with connect(etcd, password="new") as operator, await admit(operator) as tenant:
        assert await tenant.transact({}, [Put(OWN + "a", b"1")])


async def test_the_same_credential_works_again_after_a_wipe(etcd):
    async with (
        connect(etcd) as operator,
        await admit(operator) as tenant,
        watching(tenant, OWN) as updates,
    ):
        await take(updates)
        etcd.wipe()
        await put(operator, OWN + "a", b"1")
        await admit(operator)
        assert isinstance(await take(updates), Outage)
        assert await next_snapshot(updates) == {OWN + "a": b"1"}
        with pytest.raises(StoreUnavailable, match="permission denied"):
            await tenant.read(OTHER)


async def test_a_namespace_that_would_get_the_operators_own_user_does_not_lock_it_out(etcd):
    async with connect(etcd) as root:
        await Tenants(root.gateway).enable_auth()
    etcd.etcdctl("user", "add", f"laststep-team:{etcd.password}")
    etcd.etcdctl("user", "grant-role", "laststep-team", "root")
    async with connect(etcd, username="laststep-team") as operator, await admit(operator) as tenant:
        await put(tenant, OWN + "a", b"1")
        with pytest.raises(StoreUnavailable, match="permission denied"):
            await tenant.read(OTHER)
    async with connect(etcd, username="laststep-team") as restarted:
        assert await restarted.read(ROOT) == {OWN + "a": b"1"}
