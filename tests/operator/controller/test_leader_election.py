import asyncio
import time

import pytest

from laststep_operator.controller import leader_election
from laststep_operator.controller.leader_election import LeaderElection, LeadershipLost
from laststep_operator.kube.client import Api, leases_path, load_configuration
from tests.operator.controller.helpers import patch, running
from tests.support.relay import Relay


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(leader_election, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(leader_election, "LEASE_SECONDS", 3)
    monkeypatch.setattr(leader_election, "GIVE_UP_SECONDS", 2)


@pytest.fixture
def lease(namespace):
    return f"{leases_path(namespace)}/{leader_election.LEASE_NAME}"


async def test_one_of_many_wins_and_a_release_hands_over(admin, namespace, lease, monkeypatch):
    monkeypatch.setattr(leader_election, "LEASE_SECONDS", 3600)
    replicas = [LeaderElection(admin, namespace, name) for name in "abcd"]
    won = await asyncio.gather(*(each._claim() for each in replicas), return_exceptions=True)
    assert won.count(True) == 1
    leader = replicas.pop(won.index(True))
    await replicas[0].release()
    assert not await replicas[0]._claim()
    await leader.release()
    assert await replicas[0]._claim()
    assert (await admin.find(lease))["spec"]["leaseTransitions"] == 1


async def test_a_leader_that_is_cut_off_stops_before_another_starts(plane, admin, namespace):
    configuration = await load_configuration(str(plane.kubeconfig))
    async with Relay(plane.url) as relay:
        configuration.host = relay.url
        async with Api(configuration, connections=1) as api:
            leader, standby = (
                LeaderElection(api, namespace, "a"),
                LeaderElection(admin, namespace, "b"),
            )
            await leader.win()
            async with running(leader.hold(), standby.win()) as (holding, winning):
                relay.mute()
                await asyncio.wait([holding, winning], return_when=asyncio.FIRST_COMPLETED)
                assert not winning.done()
                with pytest.raises(LeadershipLost, match="could not renew"):
                    holding.result()
                await winning


async def test_a_lease_is_timed_from_when_it_was_seen_to_change(admin, namespace, lease):
    await LeaderElection(admin, namespace, "a").win()
    await patch(admin, lease, {"spec": {"renewTime": "2001-01-01T00:00:00.000000Z"}})
    standby, began = LeaderElection(admin, namespace, "b"), time.monotonic()
    assert not await standby._claim()
    await admin.request("DELETE", lease)
    await standby.win()
    assert time.monotonic() - began >= leader_election.LEASE_SECONDS


async def test_a_leader_notices_a_usurper(admin, namespace, lease):
    leader = LeaderElection(admin, namespace, "a")
    await leader.win()
    await patch(admin, lease, {"spec": {"holderIdentity": "b"}})
    with pytest.raises(LeadershipLost, match="another replica"):
        await leader.hold()
