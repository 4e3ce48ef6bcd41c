"""Tests when a job that trains on under a notice switches to the replacement pod."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Vote
from laststep_operator.plan.objects import Notice, Termination
from laststep_sidecar.coordinator.rounds import RoundInputs, next_rounds
from laststep_store.schema import keys
from laststep_store.schema.records import SaveMetrics
from tests.operator.plan.world import KEY, World, spec

TAINT = Notice("taint", lead_seconds=120)


def noticed(save_seconds=2.0, notice=TAINT, **spec):
    world = World(maxFailures=0, **spec).start()
    world.put(keys.SAVE_METRICS, SaveMetrics(last_save_seconds=save_seconds))
    world.report(0, step_seconds=1.0)
    world.notify(1, notice)
    return world


def request(world):
    return world.records.requests.get("notice")


def test_the_job_trains_on_until_the_replacement_is_warm():
    world = noticed()
    leaving, (replacement,) = world.pod(1), world.replacements
    assert (replacement.worker, replacement.excluded_nodes) == (1, {"node-1"})
    assert world.status.message == "training while a replacement starts"
    world.bring_up(replacement, warming=True)
    world.settle(20)
    assert not request(world).interrupts
    assert not world.pod(1).deleting

    world.bring_up(world.pods[replacement.uid])
    imported = world.records.reports[replacement.uid]
    world.put(keys.REPORTS + replacement.uid, replace(imported, awaits_compile_cache=True))
    world.settle()
    assert not request(world).interrupts

    world.bring_up(world.pods[replacement.uid])
    world.settle()
    assert request(world).interrupts
    world.interrupt(40)
    assert (world.end.cause, world.end.steps_lost) == ("Preempted", 0)
    assert world.pods[leaving.uid].deleting
    assert (world.start(40).pod(1).uid, len(world.created)) == (replacement.uid, 3)
    assert world.counts == (2, 1, 0)


@pytest.mark.parametrize(
    ("save_seconds", "lead", "timeout", "after"),
    [(2, 120, "5m", 108), (20, 120, "5m", 54), (2, 3600, "5m", 300), (None, 120, "5m", 60)],
    ids=["deadline", "slow save", "timeout", "unmeasured save"],
)
def test_without_a_replacement_the_job_switches_in_time(save_seconds, lead, timeout, after):
    world = noticed(save_seconds, Notice("taint", lead_seconds=lead), handoverTimeout=timeout)
    assert request(world).switch_at == world.now + after
    assert world.settle(after - 1).requeue_after_seconds == 1
    assert not request(world).interrupts
    world.settle(1)
    assert request(world).interrupts
    (replacement,) = world.replacements
    world.interrupt(40)
    assert world.start().pod(1).uid == replacement.uid


@pytest.mark.parametrize(
    "how",
    [
        {"handoverTimeout": "0s"},
        {"checkpoint": None},
        {"notice": Notice("scheduler", lead_seconds=600, urgent=True)},
        {"notice": Notice("taint", lead_seconds=10)},
    ],
    ids=str,
)
def test_the_job_stops_at_once_if_no_handover_is_possible(how):
    assert request(noticed(**how)).interrupts


def test_ranks_that_have_not_joined_get_no_handover():
    world = World().start(joined=False)
    world.notify(1, TAINT)
    assert (request(world).interrupts, world.replacements) == (True, [])


def test_a_quota_ends_the_wait():
    world = World().start()
    world.refusal = "exceeded quota"
    world.refused_by_quota = True
    world.notify(1, TAINT)
    assert request(world).interrupts


@pytest.mark.parametrize(
    ("blocker", "interrupts"),
    [
        ("Unschedulable: node(s) unavailable due to a ReadWriteOncePod access mode", True),
        ("Unschedulable: Insufficient nvidia.com/gpu", False),
    ],
)
def test_a_volume_for_one_pod_ends_the_wait_and_a_full_cluster_does_not(blocker, interrupts):
    world = noticed()
    world.change(
        world.replacements[0], blocker=blocker, waits_for_volume="ReadWriteOncePod" in blocker
    )
    world.settle()
    assert request(world).interrupts == interrupts


def test_a_withdrawn_notice_frees_the_replacement_and_restarts_nothing():
    world = noticed()
    world.notify(1)
    assert (request(world), world.replacements, world.counts) == (None, [], (1, 0, 0))
    assert not world.pod(1).deleting


def test_a_node_that_dies_early_is_a_preemption_and_the_replacement_is_kept():
    world = noticed()
    (replacement,) = world.replacements
    world.save(11, "preemption")
    for worker in 0, 1:
        world.report(worker, step=15)
    world.terminate(1, disrupted=True)
    world.answer()
    assert (world.end.cause, world.end.steps_lost) == ("Preempted", 4)
    assert "after the first save" in world.end.message
    assert (world.start().pod(1).uid, world.counts) == (replacement.uid, (2, 1, 0))


def test_every_leaving_worker_needs_its_replacement():
    world = noticed()
    world.notify(0, TAINT)
    first, second = world.replacements
    world.bring_up(first)
    world.settle()
    assert not request(world).interrupts
    world.bring_up(second)
    world.settle()
    assert request(world).interrupts


def test_a_sigterm_that_nothing_explains_ends_a_handover_at_once():
    world = noticed(notice=Notice("maintenance", lead_seconds=3600))
    assert not request(world).interrupts
    world.report(1, {"terminating": True})
    world.settle()
    assert request(world).interrupts


def test_a_replacement_that_crashes_is_no_failure_and_is_not_made_again_and_again():
    world = noticed()
    world.change(world.replacements[0], termination=Termination(False, 1), finished=True)
    world.settle(60)
    assert (len(world.created), world.counts) == (3, (1, 0, 0))


def test_a_job_that_ends_during_a_handover_succeeds_and_frees_the_replacement():
    world = noticed()
    world.complete()
    assert (world.status.phase, world.counts, world.replacements) == ("Succeeded", (1, 0, 0), [])


def test_a_refusal_that_the_old_pod_does_not_cause_is_trained_through():
    world = World().start()
    world.refusal = 'failed calling webhook "policy.example.com": context deadline exceeded'
    world.notify(1, TAINT)
    assert not request(world).interrupts


def test_an_urgent_notice_during_a_handover_keeps_the_replacement():
    world = noticed()
    (replacement,) = world.replacements
    world.bring_up(replacement, warming=True)
    world.notify(0, Notice("scheduler", urgent=True))
    assert request(world).interrupts
    world.interrupt(40)
    assert world.start().pod(1).uid == replacement.uid


def test_a_replacement_whose_node_falls_silent_is_replaced_in_seconds():
    world = noticed()
    world.bring_up(world.replacements[0], warming=True)
    (replacement,) = world.replacements
    del world.store[KEY.prefix + keys.ALIVE + replacement.uid]
    assert world.settle().suspect_nodes == {replacement.node}


def test_each_further_worker_that_gets_a_notice_is_worth_a_save_at_once():
    world = noticed(workers=3)

    def saves():
        """What the coordinator decides now, when every rank votes at once."""
        records = world.records
        before, requests = records.rounds, list(records.requests.values())
        votes = [replace(r, vote=Vote(before.closed + 1, 20)) for r in records.member_reports()]
        now = RoundInputs(
            world.attempt, records.checkpoint_state, votes, requests, True, 0, 0, world.now
        )
        after = next_rounds(next_rounds(before, now), now)
        world.put(keys.ROUNDS, after)
        world.settle(5)
        return [(d.reason, d.interrupts) for d in after.decisions if d.round > before.closed]

    world.change(world.pod(1), notices=(Notice("pod deletion", deadline=world.now + 600),))
    world.report(1, {"terminating": True})
    world.settle()
    assert (saves(), saves()) == ([("preemption", False)], [])
    for position in 0, 2:
        world.notify(position, TAINT)
        assert (saves(), saves()) == ([("preemption", False)], [])


def test_a_pod_for_scaling_up_does_not_stand_in_for_the_replacement():
    world = noticed()
    world.spec = spec(workers=4)
    world.settle()
    for replacement in world.replacements[1:]:
        world.bring_up(replacement)
    world.settle()
    assert [each.interrupts for each in world.records.requests.values()] == [False]
    world.bring_up(world.replacements[0])
    world.settle()
    assert request(world).interrupts


def test_the_deadline_of_a_withdrawn_notice_goes_with_it():
    world = noticed(notice=Notice("taint", lead_seconds=30))
    began = world.now
    world.notify(0, Notice("maintenance", lead_seconds=3600))
    world.now += 5
    world.notify(1)
    world.settle(60)
    assert (request(world).worker, request(world).deadline) == (0, began + 3600)
    assert (request(world).interrupts, len(request(world).causes)) == (False, 1)
