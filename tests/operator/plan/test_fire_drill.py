"""Tests the fire drill that the annotation `laststep.dev/preempt` asks for."""

import pytest

from laststep_operator.plan.actions import DeletePod
from tests.operator.plan.world import World


@pytest.mark.parametrize(
    ("notice", "grace"), [("", 120), (" 45s", 45), ("  1m30s ", 90), (" 1ms", 1), (" 2h", 600)]
)
def test_after_a_save_a_drill_deletes_its_pod_once_with_the_notice_as_its_grace(notice, grace):
    world = World().start()
    world.change_node(1, usual_notice_seconds=120)
    pod = world.pod(1)
    world.commands = {"preempt": pod.name + notice}
    world.settle()
    world.agree_to_save(11)
    world.save(11, "manual", error="the disk is full")
    world.settle(3600)
    assert not world.pod(1).deleting
    assert world.status.message.startswith("waiting for a save before the fire drill")
    world.agree_to_save(12)
    world.save(12, "manual")
    first = world.plan()
    assert first.actions[-1] == DeletePod(pod.name, pod.uid, grace)
    assert first.status.commands_done == {}
    world.settle()
    assert world.status.commands_done == world.commands
    world.change(pod, deleting=False)  # A later pod of the same name.
    assert world.plan().actions == []


@pytest.mark.parametrize("order", ["1", "another-jobs-pod", "{pod} soon", "{pod} 0s"])
def test_a_drill_that_names_no_pod_or_no_duration_does_nothing_and_says_so(order):
    world = World().start()
    world.commands = {"preempt": order.format(pod=world.pod(1).name)}
    result = world.plan()
    assert (result.actions, result.status.commands_done) == ([], world.commands)
    assert [event.type for event in result.events if event.reason == "FireDrill"] == ["Warning"]
