"""The status, the Events and the count of lost steps of a job whose saves are protected first."""

from dataclasses import replace

import pytest

from laststep_common.protocol.messages import Committed, MemoryBudget, Save
from laststep_operator.api.status.timeline import Saved, Span, read
from laststep_operator.controller.predicates import is_only_progress
from laststep_operator.plan.objects import Notice
from laststep_store.schema import keys
from laststep_store.schema.records import (
    CheckpointState,
    Commit,
    Copy,
    Protected,
    Rollback,
    Rounds,
    SaveMetrics,
)
from tests.operator.plan.world import World

GIB = 2**30


def amend(world, **changes):
    world.put(keys.CHECKPOINT_STATE, replace(world.records.checkpoint_state, **changes))


def protect(world, step, reason="periodic", ends_attempt=False):
    """Each worker holds the other's shard of a save of `step`, which is not durable."""
    state, name = world.records.checkpoint_state, f"step-{step}"
    save = Save(state.settled, step, reason, interrupts=ends_attempt)
    sequence = state.first_sequence + state.settled
    amend(world, protected=Protected(name, save, sequence, world.now, 2.0, ends_attempt))
    for worker in 0, 1:
        copies = tuple(Copy(name, rank, rank, save) for rank in (0, 1))
        world.report(worker, step=step, copies=copies, saves_begun=save.ordinal + 1)
    world.settle()


def protected_at_100(**spec):
    """A job whose step 10 is durable and whose step 100 is protected, now at step 120."""
    world = World(**spec).start()
    world.save(10)
    protect(world, 100)
    for worker in 0, 1:
        world.report(worker, step=120)
    world.settle()
    return world


def lose_a_worker(world):
    world.now += 1
    world.terminate(1, disrupted=True)
    world.answer()


def begin_attempt(world):
    world.settle(400)
    world.settle()
    world.get_ready()
    world.report(0, copies=(Copy("step-100", 0, 0, Save(1, 100, "periodic")),))
    world.settle()
    assert world.status.phase == "Running"


def resume(world, step, root=None, **changes):
    """The attempt's coordinator chooses `step`, which is only in the pods if it is after 10."""
    name, token = f"step-{step}", world.attempt.token
    if step > 10 and not root:
        changes["protected"] = Protected(name, Save(1, step, "periodic"), 2, world.now)
    chosen = Committed("", name, step, "periodic", 2, root=root)
    state = CheckpointState(token, first_sequence=9, ready=True, resume=chosen, **changes)
    world.put(keys.CHECKPOINT_STATE, state)
    world.settle()


def train(world, step):
    token = world.attempt.token
    world.put(keys.ROUNDS, Rounds(token, gate="open"))
    for worker in 0, 1:
        world.report(worker, {"token": token, "running": True}, token=token, joined=1, step=step)
    world.settle()


def steps(world):
    return world.status.last_checkpoint.step, world.status.protected_checkpoint.step


def lost(world):
    """The lost steps in the totals, once the timeline and Prometheus' counter agree with them."""
    totals = world.status.totals
    spans = read(Span, world.status.chronicle.attempts)
    assert sum(span.steps_lost for span in spans) == totals.steps_lost
    assert (totals.steps_unconfirmed, totals.assumed_resume) == (0, None)
    return totals.steps_lost


def messages(world, reason):
    return [event.message for event in world.events.values() if event.reason == reason]


def test_the_protected_checkpoint_leads_the_durable_one_and_keeps_its_time():
    world = protected_at_100()
    before = world.status.protected_checkpoint
    assert steps(world) == (10, 100)
    world.now += 300
    world.save(100)
    amend(world, protected=None)
    world.settle()
    assert steps(world) == (100, 100)
    assert (world.status.protected_checkpoint, world.status.pending_checkpoint) == (before, None)


def test_a_routine_protected_save_needs_no_prompt_write_and_no_posted_event():
    world = protected_at_100()
    before = world.status
    protect(world, 130)
    assert steps(world) == (10, 130)
    assert is_only_progress(before, world.status)
    assert world.events["protected/step-130"].routine


def test_the_protected_checkpoint_falls_back_when_the_pods_are_gone():
    world = protected_at_100()
    lose_a_worker(world)
    assert steps(world) == (10, 100)
    world.pods.clear()
    world.settle()
    assert steps(world) == (10, 10)


@pytest.mark.parametrize(("resumed", "expected"), [(100, 20), (60, 60), (10, 110)])
@pytest.mark.parametrize("unready_attempts", [0, 2, 12])
def test_lost_steps_rise_once_if_an_older_step_is_resumed(resumed, expected, unready_attempts):
    world = protected_at_100()
    lose_a_worker(world)
    assert (world.end.steps_lost, world.status.totals.steps_unconfirmed) == (20, 0)
    begin_attempt(world)
    assert steps(world) == (10, 100)
    for _ in range(unready_attempts):
        lose_a_worker(world)
        begin_attempt(world)
    resume(world, resumed)
    train(world, resumed + 1)
    assert (lost(world), steps(world)) == (expected, (10, resumed))
    first = [end.steps_lost for end in world.status.history if end.attempt == 1]
    assert first == ([expected] if unready_attempts < 10 else [])
    assert len(messages(world, "CheckpointLost")) == (resumed < 100)
    assert world.status.goodput.current == "restoring"
    assert world.status.goodput.furthest_step == 120
    assert world.counts == (2 + unready_attempts, 1 + unready_attempts, 0)


def test_a_protected_checkpoint_that_was_resumed_can_still_be_lost():
    world = protected_at_100()
    lose_a_worker(world)
    begin_attempt(world)
    resume(world, 100)
    assert messages(world, "Resumed") == ["Attempt 2 resumes from step 100, which the pods hold"]
    train(world, 105)
    lose_a_worker(world)
    begin_attempt(world)
    resume(world, 10)
    assert [end.steps_lost for end in world.status.history] == [20, 95]
    assert lost(world) == 115


@pytest.mark.parametrize("choice", [{"rollback": Rollback(10, "a")}, {"root": "/other"}])
def test_a_rollback_or_a_start_from_another_run_is_no_loss(choice):
    world = protected_at_100()
    lose_a_worker(world)
    begin_attempt(world)
    resume(world, 10, **choice)
    assert (lost(world), messages(world, "CheckpointLost")) == (20, [])


def test_an_earlier_rollback_to_the_same_step_does_not_hide_a_loss():
    world = protected_at_100()
    amend(world, rollback=Rollback(10, "a"))
    lose_a_worker(world)
    begin_attempt(world)
    resume(world, 10, rollback=Rollback(10, "a"))
    assert lost(world) == 110


def test_a_job_that_fails_loses_the_steps_that_are_not_durable():
    world = protected_at_100(maxFailures=0)
    world.fail()
    world.settle()
    assert (world.status.phase, world.end.steps_lost, lost(world)) == ("Failed", 110, 110)
    assert (steps(world), len(messages(world, "CheckpointLost"))) == ((10, 10), 1)


@pytest.mark.parametrize(("resumed", "expected"), [(115, 5), (10, 110)])
def test_a_save_after_the_protected_one_keeps_the_count_open_both_ways(resumed, expected):
    world = protected_at_100()
    world.report(0, saves_begun=3)
    lose_a_worker(world)
    assert (world.status.totals.steps_lost, world.status.totals.steps_unconfirmed) == (20, 20)
    begin_attempt(world)
    lose_a_worker(world)
    begin_attempt(world)
    resume(world, resumed)
    assert (lost(world), world.status.history[0].steps_lost) == (expected, expected)
    assert len(messages(world, "Recovered")) == (resumed > 100)


def test_only_a_protected_save_beyond_all_earlier_attempts_counts_as_progress():
    world = protected_at_100()
    world.fail()
    begin_attempt(world)
    resume(world, 10)
    train(world, 11)
    protect(world, 110)
    assert world.status.recent_failures == 1
    protect(world, 121)
    assert world.status.recent_failures == 0
    world.fail()
    world.settle()
    assert world.status.recent_failures == 1


@pytest.mark.parametrize("adopted", [False, True])
def test_a_handed_over_save_is_announced_as_protected_and_later_as_committed(adopted):
    world = World(handoverTimeout="0s").start()
    world.save(10)
    world.notify(1, Notice("taint spot", lead_seconds=120, kind="taint"))
    world.decide(100)
    world.now += 5
    protect(world, 100, "preemption", ends_attempt=True)
    for worker in 0, 1:
        world.exit(worker, 75)
    world.settle()
    assert (world.end.cause, world.end.steps_lost) == ("Preempted", 0)
    assert world.status.totals.notice_margin_seconds == 115
    event = world.events["protected/step-100"]
    assert (event.message, event.routine) == ("Protected step 100 (preemption) in 2 s", False)
    commit = Commit("u", "step-100", 2, 100, "preemption", world.now, 2, "", True)
    begin_attempt(world)
    if not adopted:
        resume(world, 100, inherited=("step-100",))
        assert len(messages(world, "Committed")) == 1
    world.put(keys.COMMITS + commit.name, commit)
    resume(world, 100)
    amend(world, protected=None)
    world.settle()
    assert messages(world, "Committed")[1:] == [
        "Committed step 100 (preemption), which an earlier attempt saved"
    ]
    assert (steps(world), lost(world)) == ((100, 100), 0)
    saves = read(Saved, world.status.chronicle.saves)
    assert [(save.step, save.outcome) for save in saves] == [(10, "committed"), (100, "protected")]


def reason(world):
    world.settle()
    return (condition := world.condition("Protected")) and condition.reason


def test_the_condition_follows_the_reports_and_warns_only_when_protection_ends():
    world = World().start()
    assert reason(world) == "EarlierRelease"
    world.report(0, copies=())
    world.report(1, copies=(), unprotected="its state needs a shared directory")
    assert reason(world) == "NoPeerCopy"
    assert world.condition("Protected").message == "worker 1: its state needs a shared directory"
    world.report(1, unprotected=None, copies=(Copy("a", 1, 1, Save(0, 10, "periodic")),))
    assert reason(world) is None
    world.report(0, copies=world.records.member_reports()[1].copies)
    assert reason(world) == "CopiedToPeers"
    world.report(0, copies=())
    assert (reason(world), messages(world, "Unprotected")) == ("CopiedToPeers", [])
    world.report(0, unprotected="no room" * 10_000)
    assert (reason(world), len(messages(world, "Unprotected"))) == ("NoPeerCopy", 1)
    assert len(world.condition("Protected").message) < 2000


def test_a_notice_that_leaves_a_worker_without_a_peer_is_no_warning():
    world = protected_at_100()
    world.notify(1, Notice("taint spot", lead_seconds=120, kind="taint"))
    world.report(0, unprotected="no peer")
    assert (reason(world), messages(world, "Unprotected")) == ("CopiedToPeers", [])


@pytest.mark.parametrize(
    ("spec", "expected"), [({}, "SingleWorker"), ({"checkpoint.peerCopies": "Never"}, "Disabled")]
)
def test_a_job_that_is_not_meant_to_have_peer_copies_has_its_own_reason(spec, expected):
    world = World(workers=1, **spec).start()
    world.report(0, copies=(), unprotected="no peer")
    assert reason(world) == expected


def test_fits_notice_judges_the_path_that_a_notice_would_take():
    world = protected_at_100()
    world.put(keys.SAVE_METRICS, SaveMetrics(last_save_seconds=330, last_protect_seconds=2))
    world.report(0, step_seconds=1.0)
    world.settle()
    fit = world.condition("FitsNotice")
    assert (fit.status, fit.message) == ("True", "a save counts once it is protected")
    world.report(1, unprotected="no room")
    world.settle()
    fit = world.condition("FitsNotice")
    assert fit.status == "False"
    assert fit.message.endswith("a save counts once it is in the storage")


def test_memory_is_the_smallest_valid_budget_and_ignores_small_changes():
    world = World().start()

    def shown(limit, budget):
        world.report(1, {"memory": MemoryBudget(limit, budget)})
        world.settle()
        return world.status.memory.limit_bytes, world.status.memory.budget_bytes

    world.report(0, {"memory": MemoryBudget(64 * GIB, 40 * GIB)})
    assert shown(80 * GIB, 30 * GIB) == (80 * GIB, 30 * GIB)
    assert shown(80 * GIB, 29 * GIB) == (80 * GIB, 30 * GIB)
    assert shown(80 * GIB, -GIB) == (80 * GIB, 0)
    assert shown(2**60, 0) == (64 * GIB, 40 * GIB)
