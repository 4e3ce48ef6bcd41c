"""Groups of pods, beside a model of the rules of Kueue's pod integration (release 0.19)."""

from dataclasses import replace

import pytest

from laststep_operator.plan.actions import CloseGroup, CreatePod, DeleteGroup, ForceDeletePod
from laststep_operator.plan.objects import Claim, Notice, Termination
from laststep_operator.plan.orphans import plan_orphans
from laststep_operator.plan.pods.gang import OVERDUE_SECONDS
from tests.operator.plan.world import World, spec

KUEUE = {"kind": "Kueue", "queue": "team-a"}
RELEASED = Claim(held=False)


class GangWorld(World):
    def __init__(self, gang=KUEUE, **changes):
        super().__init__(gang=gang, **changes)
        self.deleted_groups = set()

    def members(self, name):
        return [pod for pod in self.pods.values() if pod.group.name == name]

    def act(self, action):
        match action:
            case CreatePod() if self.spec.in_kueue:
                self._admit(action)
            case CloseGroup():
                self.change(self.pods[action.uid], claim=Claim(final=True))
            case ForceDeletePod():
                del self.pods[action.uid]
            case DeleteGroup(group):
                self.deleted_groups.add(group.name)
                for pod in self.members(group.name) if group.kind == "Kueue" else ():
                    self.change(pod, claim=RELEASED, deleting=True)
            case _:
                super().act(action)

    def _admit(self, action):
        others = self.members(action.group)
        failed = [pod for pod in others if pod.finished and pod.termination.exit_code != 0]
        active = [p for p in others if p not in failed and (p.node or not p.deleting)]
        assert len(active) < self.spec.pod_count, "Kueue would delete it as excess"
        assert not others or action.group not in self.deleted_groups
        super().act(action)
        self.change(list(self.pods.values())[-1], claim=Claim(), gated=True)

    def bring_up(self, pod, **launcher):
        self.change(pod, gated=False)
        super().bring_up(self.pods[pod.uid], **launcher)

    def end_pod(self, pod, exit_code=143):
        ended = Termination(disrupted=True, exit_code=exit_code)
        self.change(self.pods[pod.uid], termination=ended, finished=True)
        self.settle()

    @property
    def groups(self):
        return list(dict.fromkeys(each.group for each in self.created))


def preempt(world, *workers):
    """The attempt ends for a notice on these workers' pods, which are still running."""
    pods = [world.pod(worker) for worker in workers]
    notice = Notice("pod deletion", deadline=world.now + 600)
    for pod in pods:
        world.change(pod, notices=(notice,), deleting=True)
    world.interrupt(11)
    world.settle()
    return pods


def test_a_queued_job_says_so_and_waits_for_as_long_as_it_takes():
    world = GangWorld()
    world.settle()
    world.settle(86_400)
    [group] = world.groups
    assert world.status.message == f"waiting for Kueue to admit the Workload {group}"
    assert (len(world.created), world.deleted_groups) == (2, set())


def test_pods_that_kueue_ignores_are_a_warning():
    world = World(gang=KUEUE).start()
    assert [e.reason for e in world.events.values() if e.type == "Warning"] == ["NotQueued"]


def test_with_kueue_a_notice_stops_the_job_at_once():
    world = GangWorld().start()
    world.notify(1, Notice("spot", lead_seconds=3600))
    assert world.records.requests["notice"].interrupts
    assert world.replacements == []


@pytest.mark.parametrize("workers", [(1,), (0, 1)])
def test_a_replacement_joins_the_same_group_once_its_place_is_free(workers):
    world = GangWorld().start()
    for count, pod in enumerate(preempt(world, *workers)):
        assert len(world.created) == 2 + count
        world.end_pod(pod)
    world.start()
    assert (len(world.groups), world.deleted_groups, world.counts) == (1, set(), (2, 1, 0))


def test_a_dead_nodes_pod_is_dropped_once_the_scheduler_avoids_that_node():
    world = GangWorld().start()
    survivor, lost = world.pod(0), world.pod(1)
    world.lapse(1)
    world.change_node(1, heartbeat=world.now - 20)
    world.fail(0)
    world.settle(30)
    assert world.pods[lost.uid].deleting
    assert len(world.created) == 2

    world.change_node(1, ready=False)
    world.settle()
    assert lost.uid not in world.pods
    assert world.start().pod(0).uid == survivor.uid
    assert (len(world.groups), world.counts) == (1, (2, 1, 0))


@pytest.mark.parametrize("fate", ["succeeds", "hangs"])
def test_a_group_with_a_place_that_never_comes_free_is_given_up(fate):
    world = GangWorld().start()
    [pod] = preempt(world, 1)
    if fate == "succeeds":
        world.end_pod(pod, exit_code=0)
    else:
        world.settle(600 + OVERDUE_SECONDS + 1)
    old, new = world.groups
    assert world.deleted_groups == {old}
    assert world.start().pod(0).group.name == new


@pytest.mark.parametrize("gang", [KUEUE, {"kind": "Volcano"}, {"kind": "Coscheduling"}])
def test_a_new_size_is_a_new_group_and_the_old_one_stays_until_the_save(gang):
    world = GangWorld(gang).start()
    world.spec = spec(gang=gang, workers=3)
    world.settle()
    assert world.deleted_groups == set()
    world.interrupt(11, "manual")
    world.start()
    old, new = world.groups[0], world.groups[-1]
    assert world.deleted_groups == {old}
    assert [world.pod(worker).group.name for worker in range(3)] == [new] * 3


def test_a_replacement_joins_the_podgroup_of_the_pod_that_it_replaces():
    world = GangWorld({"kind": "Volcano"}).start()
    world.notify(1, Notice("spot", lead_seconds=120))
    assert [pod.group for pod in world.replacements] == [world.pod(1).group]


def test_a_suspended_job_gives_its_quota_back():
    world = GangWorld().start()
    world.spec = spec(gang=KUEUE, suspend=True)
    world.interrupt(11, "suspend")
    world.settle()
    assert world.deleted_groups == set(world.groups)
    world.spec = spec(gang=KUEUE)
    world.start()
    assert len(world.groups) == 2


def test_an_admitted_job_that_finds_too_few_nodes_gives_its_quota_back():
    world = GangWorld()
    world.settle()
    world.get_ready(without=[1])
    world.settle()
    world.settle(900)
    assert world.deleted_groups == set(world.groups)


@pytest.mark.parametrize("kueue_answers", [True, False])
def test_a_finished_job_closes_its_group_and_keeps_its_logs_if_it_can(kueue_answers):
    world = GangWorld().start()
    world.complete()
    assert sum(pod.claim.final for pod in world.pods.values()) == 1
    for pod in list(world.pods.values()):
        world.change(pod, claim=RELEASED if kueue_answers else pod.claim)
        world.end_pod(pod, exit_code=0)
    assert world.settle().requeue_after_seconds == (None if kueue_answers else OVERDUE_SECONDS)
    world.settle(OVERDUE_SECONDS)
    assert len(world.deleted_groups) == (0 if kueue_answers else 1)


def test_a_deleted_job_leaves_no_finalizer_behind():
    world = GangWorld().start()
    first, second = (replace(pod, deleting=True) for pod in world.pods.values())
    assert plan_orphans([first, second], world.records) == [DeleteGroup(first.group)]
    assert plan_orphans([replace(first, claim=RELEASED)], world.records) == []
