"""Frequent saves, which go only to a peer, and the resumes from them after an unannounced loss."""

import asyncio
import dataclasses

import pytest

from laststep._runtime.frequent_schedule import MOST_PATIENCE_SECONDS, FrequentSchedule
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import MemoryBudget, Save
from laststep_sidecar.coordinator import frequency
from laststep_sidecar.coordinator.checkpoints import adoption, inheritance
from laststep_sidecar.coordinator.checkpoints.catalog import HeldSave
from laststep_sidecar.coordinator.rounds import RESCHEDULE_SECONDS
from laststep_sidecar.worker.report import build_report, without_progress
from laststep_store.schema.records import Best, Copy, FrequentReport, Policy, Report
from tests.sidecar.peer_rig import PeerRig
from tests.sidecar.rig import results, store_is_down, until
from tests.sidecar.test_copy_decisions import FIRST, attempt, origin
from tests.storage.runs import VolumePlace

ADAPTER = """
import laststep._adapters.base
class Frequent(laststep._adapters.base.Adapter, Weights):
    saves_alone = True
state.__class__, state.allows_frequent_saves = Frequent, True
import laststep._runtime.frequent_schedule as schedule
schedule.LEAST_PATIENCE_SECONDS = {patience}
"""


@pytest.fixture
def rig(tmp_path):
    with PeerRig(tmp_path, VolumePlace(tmp_path / "checkpoints")) as rig:
        yield rig


@pytest.fixture
def start(rig, monkeypatch):
    """Commits step 1, and has the ranks make a frequent save at step 2 and at each `interval`."""

    def start(interval, workers=2, ranks=1, patience=60, **policy):
        wanted = [None]
        monkeypatch.setattr(frequency, "interval", lambda *_: wanted[0])
        for rank in rig.launch(workers, ranks, keep=10, frequent_budget=0.02, **policy):
            rank.run(ADAPTER.format(patience=patience))
        rig.all("join()")
        rig.all("(train(1), job.save())")
        rig.tidied(1)
        wanted[0] = interval
        until(lambda: rig.skip(RESCHEDULE_SECONDS) or rig.records.rounds.frequent_steps)
        assert rig.decision().step == 2
        return rig.pods

    return start


def train(rig, until_step):
    """Trains step by step, as the collectives of a real job make its ranks do."""
    for step in range(rig.ranks[0].step + 1, until_step + 1):
        rig.all(f"train({step})")


def copied(rig, step):
    """Waits until every pod has given a peer its frequent save of this step."""
    workers = [pod.service.sidecar.worker for pod in rig.pods]
    until(lambda: all(worker.frequent.report([]).step == step for worker in workers))


def lose(rig, *pods):
    rig.lose(*pods)
    rig.end()


@pytest.mark.parametrize(("worker", "ranks"), [(0, 1), pytest.param(1, 2, marks=pytest.mark.slow)])
def test_an_unannounced_loss_resumes_the_last_frequent_save(rig, start, worker, ranks):
    pods = start(1, ranks=ranks)
    train(rig, 7)
    copied(rig, 7)
    rig.storage.downloaded.clear()

    lose(rig, pods[worker])

    assert rig.resume() == 7
    assert rig.storage.downloaded == []
    rig.durable(7)
    rig.all("(train(8), job.save())")
    rig.durable(8)
    assert rig.commits == [(1, "manual"), (7, "periodic"), (8, "manual")]
    rig.assert_storage_holds(1, 7, 8)
    until(lambda: all({step for step, _ in pod.shards} == {8} for pod in rig.pods))


def test_frequent_saves_reach_neither_the_store_nor_the_storage(rig, start):
    pods = start(1)
    train(rig, 4)
    copied(rig, 4)
    until(lambda: not any(report.copies for report in rig.records.member_reports()))
    workers = [pod.service.sidecar.worker for pod in pods]
    stored, reports = [], set()

    async def tap(operation, arguments, proceed):
        stored.extend([operation] * operation.startswith("storage"))
        # The heartbeat writes at once only if one of these fields has changed.
        urgent = (without_progress(build_report(worker, 0)) for worker in workers)
        reports.add(repr([dataclasses.replace(each, stalled=False) for each in urgent]))
        return await proceed()

    for pod in pods:
        pod.tap = tap
    before = rig.records.rounds, rig.records.checkpoint_state

    train(rig, 12)

    copied(rig, 12)
    assert (stored, len(reports)) == ([], 1)
    assert (rig.records.rounds, rig.records.checkpoint_state) == before
    kept = [(step, rank) for step in (10, 11, 12) for rank in (0, 1)]
    until(lambda: all(pod.shards == kept and len(pod.files) == len(kept) for pod in pods))


def test_the_save_before_stays_until_every_pod_has_copied_the_next(rig, start):
    fast, slow = start(2)
    train(rig, 5)
    asked = asyncio.Event()

    async def never_copies(operation, arguments, proceed):
        if operation == "peer put":
            asked.set()
            await asyncio.Future()
        return await proceed()

    slow.tap = never_copies
    train(rig, 6)
    until(asked.is_set)
    fast.ranks[0].do("train(7)")
    waiting = slow.ranks[0].begin("train(7)")
    until(lambda: (6, 0) in slow.shards and (2, 0) not in fast.shards)
    assert not waiting.done()

    lose(rig, slow)

    assert rig.resume() == 4


def test_a_peer_that_hangs_holds_training_up_only_once(rig, start):
    _, slow = start(1, patience=0)
    train(rig, 2)
    copied(rig, 2)

    async def never_copies(operation, arguments, proceed):
        return await (asyncio.Future() if operation == "peer put" else proceed())

    slow.tap = never_copies
    train(rig, 20)

    assert [step for step, _ in slow.ranks[0].saves] == [1, 2, 3]


def test_a_loss_of_a_pod_and_its_peer_falls_back_to_the_durable_checkpoint(rig, start):
    pods = start(1, workers=3)
    train(rig, 4)
    copied(rig, 4)
    holder = next(pod for pod in pods[1:] if (4, 0) in pod.shards)

    lose(rig, pods[0], holder)

    assert rig.resume() == 1
    until(lambda: all({step for step, _ in pod.shards} <= {1} for pod in rig.pods))


def test_a_regular_save_replaces_the_frequent_ones_before_it(rig, start):
    pods = start(3)
    train(rig, 5)
    copied(rig, 5)

    rig.all("job.save()")

    rig.durable(5)
    until(lambda: not any(pod.service.sidecar.worker.frequent_shards for pod in pods))
    lose(rig, pods[1])
    assert rig.resume() == 5
    assert rig.commits == [(1, "manual"), (5, "manual")]


def test_a_frequent_save_outranks_a_regular_one_that_failed(rig, start):
    pods = start(3)
    train(rig, 6)
    copied(rig, 5)
    rig.ranks[1].next_save("on_full_disk")
    rig.all("job.save()")
    rig.settled(2)

    lose(rig, pods[1])

    assert rig.resume() == 5


def test_a_frequent_save_with_nan_is_never_resumed(rig, start):
    pods = start(1)
    train(rig, 3)
    rig.ranks[1].next_save("lambda c: (write(c), c.mark_not_finite('w'))")
    train(rig, 4)
    problem = until(lambda: rig.skip(1) or rig.report(1).frequent.problem)
    assert problem == "rank 1: w holds NaN or infinity"

    lose(rig, pods[0])

    assert rig.resume() == 3


def test_a_frequent_save_with_nan_is_not_inherited_though_no_sidecar_has_seen_it():
    save = Save(0, 4, "periodic", frequent=True)
    name = checkpoint_name(FIRST.token, save)

    def held(not_finite):
        copy = Copy(name, 0, 1, save, not_finite=not_finite)
        return HeldSave(name, FIRST, save, {(0, 1): {"a0": copy}})

    assert inheritance.undiscarded([held(True), held(False)], None) == [held(False)]


def candidate(made_by, ordinal, step, frequent=False):
    save = Save(ordinal, step, "periodic", frequent=frequent)
    return adoption.Candidate(checkpoint_name(made_by.token, save), made_by, save)


def test_a_regular_save_outranks_the_frequent_one_of_its_step_and_place():
    regular, frequent = candidate(FIRST, 0, 5), candidate(FIRST, 0, 5, frequent=True)

    assert adoption.choose([regular, frequent], None, None, attempt(2)) == [regular]


@pytest.mark.parametrize("was_frequent", [False, True])
def test_of_the_saves_in_one_place_only_the_resumed_one_leads_to_a_later_attempts(was_frequent):
    resumed = candidate(FIRST, 0, 5, was_frequent)
    rivals = candidate(FIRST, 0, 5, not was_frequent), candidate(FIRST, 0, 4, frequent=True)
    later = candidate(origin(2, 2, ancestors=FIRST.lineage(resumed.save)), 0, 9)

    assert adoption.choose([*rivals, resumed, later], None, None, attempt(3)) == [resumed, later]


@pytest.mark.slow
def test_a_frequent_save_outranks_a_later_one_that_is_not_the_best(rig, start):
    pods = start(3, best=Best("loss", "min"))
    train(rig, 3)
    rig.all("job.save({'loss': 1})")
    rig.durable(3)
    train(rig, 6)
    copied(rig, 5)
    pods[0].tap = store_is_down
    rig.all("job.save({'loss': 2}, only_if_best=True)")
    until(lambda: all(2 in pod.service.sidecar.worker.queue.finished for pod in pods))

    lose(rig, pods[0])

    assert rig.resume() == 5


@pytest.mark.slow
def test_a_notice_that_cancels_a_copy_keeps_the_save_before(rig, start):
    pods = _, leaving = start(2)
    workers = [pod.service.sidecar.worker for pod in pods]
    train(rig, 5)

    async def copies_until_cancelled(operation, arguments, proceed):
        if operation != "peer put":
            return await proceed()
        while not arguments[2]():
            await asyncio.sleep(0.01)
        raise OSError("the transfer is no longer wanted")

    leaving.tap = copies_until_cancelled
    train(rig, 6)
    leaving.leaving = True
    rig.publish_peers()
    until(lambda: all(worker.has_leaving_member for worker in workers))
    train(rig, 12)
    until(lambda: rig.skip(0) or all(worker.step == 12 for worker in workers))

    lose(rig, leaving)

    assert rig.resume() == 4


@pytest.mark.slow
def test_a_rank_waits_for_its_copy_before_a_regular_save_at_the_midpoint(rig, start):
    _, slow = start(2, every_steps=5)
    worker = slow.service.sidecar.worker
    train(rig, 3)

    async def never_copies(operation, arguments, proceed):
        return await (asyncio.Future() if operation == "peer put" else proceed())

    slow.tap = never_copies
    train(rig, 4)
    rig.begin("train(5)")
    until(lambda: worker.step == 5)

    assert worker.ranks[1].activity == "save"
    assert [step for step, _ in slow.ranks[0].saves] == [1, 2, 4]


def test_a_long_step_does_not_lengthen_the_wait_for_a_copy_without_limit():
    schedule = FrequentSchedule()
    schedule.set_interval(1, 2)
    schedule.arrive(1, 0, now=0)
    schedule.saved(1, began=0, now=0)

    assert schedule.patience(2, now=3600) == MOST_PATIENCE_SECONDS


@pytest.mark.slow
def test_a_restarted_sidecar_keeps_the_shard_that_it_has_yet_to_find(rig, start):
    _, pod = start(1)
    train(rig, 3)
    copied(rig, 3)
    pod.kill_sidecar()

    async def never_finds(operation, arguments, proceed):
        return await (asyncio.Future() if operation == "memory read" else proceed())

    pod.tap = never_finds
    rig.restart_sidecar(pod)
    sidecar = pod.service.sidecar
    until(lambda: sidecar.worker.frequent_statuses)

    rig.call(sidecar.tasks["frequent saves"]())

    assert pod.copy_of(3, rank=1).exists()


def test_a_pod_that_is_over_its_budget_drops_its_frequent_saves(rig, start):
    pod, _ = start(1)
    train(rig, 3)
    copied(rig, 3)

    pod.set_launcher(memory=MemoryBudget(1, 0, exceeded=True))

    until(lambda: not pod.shards)


def test_a_notice_ends_the_frequent_saves_and_loses_no_step(rig, start):
    _, leaving = start(1)
    train(rig, 4)
    rig.storage.hold()
    rig.give_notice(leaving)
    decision = rig.decision(2)
    assert decision.frequent_steps is None

    training = rig.begin(f"train({decision.step + 1})")

    rig.protected(decision.step)
    until(lambda: rig.skip(1) or all(future.done() for future in training))
    rig.end()
    rig.lose(leaving)
    assert rig.resume() == decision.step
    assert len(rig.records.checkpoint_state.inherited) == 1


def test_frequent_saves_go_on_after_a_sidecar_restarts(rig, start):
    pods = start(1)
    train(rig, 3)
    copied(rig, 3)
    pods[1].kill_sidecar()
    train(rig, 5)
    rig.restart_sidecar(pods[1])
    until(lambda: pods[1].service.sidecar.worker.frequent.settled_step)

    def has_copied_a_step():
        train(rig, step := rig.ranks[0].step + 1)
        workers = [pod.service.sidecar.worker for pod in pods]
        return all(worker.frequent.report([]).step in (step - 1, step) for worker in workers)

    until(has_copied_a_step)
    last = results(rig.begin("job.step"))[0]
    lose(rig, pods[0])
    assert rig.resume() in (last - 1, last)


def test_a_scripts_own_state_makes_no_frequent_saves(rig):
    rig.start(frequent_budget=0.02)
    rig.all("train(3)")

    until(lambda: rig.skip(1) or rig.report(0).step == rig.report(1).step == 3)

    assert [rig.report(worker).frequent for worker in (0, 1)] == [None, None]


@pytest.mark.parametrize(
    ("measured", "current", "expected"),
    [
        ({}, None, 20),
        ({"cost_seconds": 0.001, "copy_seconds": 0.05}, 20, 1),
        ({"cost_seconds": 0.0019, "copy_seconds": 0.05}, 1, 1),
        ({"cost_seconds": 0.0021, "copy_seconds": 0.05}, 1, 2),
        ({"cost_seconds": 0.1, "copy_seconds": 0.05}, 20, 65),
        ({"cost_seconds": 0.1, "copy_seconds": 0.05}, 51, 51),
        ({"cost_seconds": 0.1, "copy_seconds": 0.05}, 100, 65),
        ({"cost_seconds": 0.001, "copy_seconds": 1.0}, 1, 26),
        ({"cost_seconds": 0.001, "problem": "no room"}, 1, 300),
    ],
)
def test_the_interval_keeps_the_slowest_workers_cost_within_the_budget(measured, current, expected):
    reports = [Report(frequent=FrequentReport()), Report(frequent=FrequentReport(**measured))]

    found = frequency.interval(Policy(frequent_budget=0.02), reports, 0.1, current)

    assert found == pytest.approx(expected, abs=1 if expected > 2 else 0)


def test_there_is_no_interval_without_a_budget_or_if_a_worker_cannot_follow_it():
    able = Report(frequent=FrequentReport())

    assert frequency.interval(Policy(), [able, able], 0.1, 5) is None
    assert frequency.interval(Policy(frequent_budget=0.02), [able, Report()], 0.1, 5) is None
    assert frequency.interval(Policy(frequent_budget=0.02), [able, able], None, 5) == 5
