"""Tests evictions for lack of disk, and drains of spot nodes, with real Kubernetes objects."""

from datetime import UTC, datetime

import pytest

from laststep_operator.kube.notice_sources import Rules
from laststep_operator.kube.views import node_view, pod_view
from tests.operator.plan.world import World

FULL = "The node was low on resource: ephemeral-storage. Threshold quantity: 2139512454."


def pod(metadata=(), **status):
    metadata = {"name": "p", "uid": "u", **dict(metadata)}
    return pod_view(
        {"metadata": metadata, "spec": {"containers": [{"name": "c"}]}, "status": status}
    )


def evict(world, message=FULL):
    ended = pod(phase="Failed", reason="Evicted", message=message).termination
    world.change(world.pod(1), termination=ended, finished=True)
    world.lapse(1)
    world.answer()


def signal_under_pressure(world):
    """The attempt ends before the kubelet has reported the eviction."""
    world.change_node(1, blocking_taints=frozenset(["node.kubernetes.io/disk-pressure"]))
    world.report(1, {"terminating": True})
    world.interrupt(10, error="No space left on device")


@pytest.mark.parametrize("strike", [evict, signal_under_pressure])
def test_a_job_that_fills_every_nodes_disk_fails_and_names_the_remedy(strike):
    world = World(maxFailures=2, handoverTimeout="0s")
    for _ in range(4):
        world.start().settle(3600)
        strike(world)
    assert (world.status.phase, world.counts) == ("Failed", (4, 1, 3))
    assert "Request ephemeral-storage" in world.status.message


def test_evictions_are_free_while_checkpoints_advance_between_them():
    world = World(maxFailures=0)
    for step in 10, 20, 30:
        world.start(step).save(step)
        evict(world)
    assert world.counts == (3, 3, 0)


def test_other_losses_stay_free_after_an_eviction():
    world = World(maxFailures=0)
    evict(world.start())
    evict(world.start(), "Pod was terminated in response to imminent node shutdown.")
    assert world.counts == (2, 2, 0)


@pytest.mark.parametrize(
    ("provider", "labels", "grace", "seconds"),
    [
        ("aws:///i-1", {"eks.amazonaws.com/capacityType": "SPOT"}, 600, 120),
        ("aws:///i-1", {"karpenter.sh/capacity-type": "spot"}, 600, 120),
        ("aws:///i-1", {"karpenter.sh/capacity-type": "spot"}, 60, 60),
        ("aws:///i-1", {}, 600, 120),
        ("aws:///i-1", {"eks.amazonaws.com/capacityType": "ON_DEMAND"}, 600, 600),
        ("azure:///vm", {"kubernetes.azure.com/scalesetpriority": "spot"}, 600, 30),
        ("gce://vm", {"cloud.google.com/gke-spot": "true"}, 600, 15),
        ("gce://vm", {}, 600, 600),
    ],
)
def test_a_drain_of_a_spot_node_gives_no_more_than_its_cloud_does(provider, labels, grace, seconds):
    world = World().start()
    drained_at, name = world.now, world.pod(1).node
    node = {"metadata": {"name": name, "labels": labels}, "spec": {"providerID": provider}}
    world.nodes[name] = node_view(node, Rules())
    deadline = datetime.fromtimestamp(drained_at + grace, UTC).isoformat()
    drained = pod({"deletionTimestamp": deadline, "deletionGracePeriodSeconds": grace})
    world.change(world.pod(1), deleting=True, deleted=drained.deleted, notices=drained.notices)
    world.settle(2)
    assert world.records.requests["notice"].deadline == drained_at + seconds
