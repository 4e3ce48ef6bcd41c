from contextlib import asynccontextmanager

import aiohttp
import pytest

from laststep_operator.api.notice_annotation import Entry
from laststep_operator.node_agent.clouds import Aws, Azure, Gcp, Metadata
from laststep_operator.node_agent.relay import updated
from tests.operator.node_agent.mocks import AwsService, AzureService, GcpService


@asynccontextmanager
async def connected(cloud, service):
    """Yields a function that polls every event source, and returns the annotation that results."""
    with service:
        async with aiohttp.ClientSession() as session:
            sources = cloud(Metadata(session, service.url)).event_sources()

            async def poll():
                return updated(None, {source.name: await source.read() for source in sources})

            yield poll


def maintenance(state, time="21 Jan 2019 09:00:43 GMT"):
    return {"Code": "system-reboot", "State": state, "EventId": "e", "NotBefore": time}


@pytest.mark.parametrize(
    ("item", "body", "expected"),
    [
        (
            "spot/instance-action",
            {"action": "stop", "time": "2017-09-18T08:22:00Z"},
            "[agent: notice 2017-09-18T08:22:00Z AWS spot interruption]",
        ),
        ("spot/instance-action", "{garbled", "[agent: notice 120s AWS spot interruption]"),
        (
            "events/recommendations/rebalance",
            {"noticeTime": "2020-10-27T08:22:00Z"},
            "[agent: hint AWS rebalance recommendation]",
        ),
        (
            "events/maintenance/scheduled",
            [maintenance("completed", "1 Jan 2019 09:00:00 GMT"), maintenance("active")],
            "[agent: notice 2019-01-21T09:00:43Z AWS maintenance system-reboot]",
        ),
        (
            "events/maintenance/scheduled",
            [maintenance("active", "some day")],
            "[agent: hint AWS maintenance system-reboot]",
        ),
        ("events/maintenance/scheduled", [maintenance("canceled")], None),
    ],
)
async def test_aws_events_become_entries(item, body, expected):
    async with connected(Aws, service := AwsService()) as poll:
        assert await poll() is None
        service.items[item] = body
        assert await poll() == expected


async def test_aws_keeps_its_token_and_renews_it_without_missing_a_poll():
    async with connected(Aws, service := AwsService()) as poll:
        await poll()
        service.tokens.clear()
        service.items["spot/instance-action"] = {"time": "2017-09-18T08:22:00Z"}
        assert "AWS spot" in await poll()
        assert service.requests.count(("PUT", "/latest/api/token")) == 2


@pytest.mark.parametrize(
    ("item", "body", "expected"),
    [
        ("preempted", "TRUE", "[agent: notice 30s GCP spot preemption]"),
        (
            "maintenance-event",
            "TERMINATE_ON_HOST_MAINTENANCE",
            "[agent: notice 3600s GCP host maintenance]",
        ),
        ("maintenance-event", "MIGRATE_ON_HOST_MAINTENANCE", None),
        (
            "upcoming-maintenance",
            {"maintenance_status": "PENDING", "window_start_time": "2024-06-12T16:00:00+00:00"},
            "[agent: hint 2024-06-12T16:00:00Z GCP upcoming maintenance]",
        ),
        ("upcoming-maintenance", "NONE", None),
        ("upcoming-maintenance", {"error": "no notifications have been received yet"}, None),
    ],
)
async def test_gcp_events_become_entries(item, body, expected):
    async with connected(Gcp, service := GcpService()) as poll:
        assert await poll() is None
        service.items[item] = body
        assert await poll() == expected


SOON = "Mon, 19 Sep 2016 18:29:47 GMT"


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        *(
            ((kind, SOON), f"[agent: notice 2016-09-19T18:29:47Z Azure {kind}]")
            for kind in ("Preempt", "Terminate", "Redeploy", "Reboot")
        ),
        (("Reboot", ""), "[agent: notice 30s Azure Reboot]"),
        (("Preempt", "", ["x", "AKS-gpu-123-vmss_2"]), "[agent: notice 30s Azure Preempt]"),
        (("Preempt", SOON, ["aks-gpu-123-vmss_25"]), None),
        (("Freeze", SOON), None),
    ],
)
async def test_azure_events_become_entries(event, expected):
    async with connected(Azure, service := AzureService()) as poll:
        assert await poll() is None
        service.schedule(*event)
        assert await poll() == expected
        service.events.clear()
        assert await poll() is None
        assert {method for method, _ in service.requests} == {"GET"}, "a POST starts the event"


@pytest.mark.parametrize("status", [403, 429, 500, 503])
@pytest.mark.parametrize(
    ("cloud", "service"), [(Aws, AwsService), (Gcp, GcpService), (Azure, AzureService)]
)
async def test_an_outage_is_not_taken_for_the_absence_of_events(cloud, service, status):
    async with connected(cloud, service := service()) as poll:
        await poll()
        service.outage = status
        with pytest.raises(aiohttp.ClientResponseError):
            await poll()
        service.outage = None
        assert await poll() is None


def test_an_event_source_that_has_not_answered_keeps_its_entries():
    before = "[agent: hint AWS rebalance recommendation] [agent: notice 120s AWS spot interruption]"
    assert updated(before, {}) == before
    assert updated(before, {"AWS rebalance": []}) == "[agent: notice 120s AWS spot interruption]"


@pytest.mark.parametrize("personal", ["hint bad fan; see [ticket]", "10m", "agent: mine"])
def test_a_persons_words_outlast_the_agents(personal):
    both = updated(personal, {"Azure": [Entry("Pre]empt")]})
    assert both == f"{personal} [agent: notice Azure Preempt]"
    assert updated(both, {"Azure": []}) == personal


def test_an_empty_annotation_is_a_persons_notice_too():
    assert updated("", {"Azure": []}) == ""
    assert updated(updated("", {"Azure": [Entry("Preempt")]}), {"Azure": []}) == "notice"
