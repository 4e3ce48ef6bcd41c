"""Saves that the job's pods protect before the storage has them, and resumes from the pods."""

import asyncio
import itertools
from pathlib import Path

import pytest

from laststep_common.formats import shared_memory
from laststep_common.protocol.messages import MemoryBudget
from laststep_sidecar.coordinator.checkpoints import protection
from laststep_sidecar.coordinator.checkpoints.protection import QUICK_STORAGE_PATIENCE_SECONDS
from laststep_sidecar.storage.manifest import MANIFEST
from laststep_sidecar.storage.shards import FOLDER_PREFIX
from laststep_sidecar.worker.copies.gathering import PEER_PATIENCE_SECONDS
from laststep_store.schema import keys
from laststep_store.schema.records import Best
from tests.sidecar.peer_rig import PeerRig
from tests.sidecar.rig import interrupted, results, until, untouched
from tests.storage.runs import BucketPlace, VolumePlace
from tests.support import s3

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with s3.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(params=["volume", pytest.param("bucket", marks=slow)])
def new_place(request, monkeypatch):
    if request.param == "volume":
        return lambda folder: VolumePlace(folder / "checkpoints")
    minio = request.getfixturevalue("minio")
    for name in s3.inherited():
        monkeypatch.delenv(name)
    for name, value in s3.environ(minio.url).items():
        monkeypatch.setenv(name, value)
    return lambda folder: BucketPlace(minio)


@pytest.fixture
def rig(tmp_path, new_place):
    with PeerRig(tmp_path, new_place(tmp_path)) as rig:
        yield rig


def start(rig, **options):
    """Commits step 1, trains on to step 3, and holds back every later upload."""
    rig.start(**{"keep": 10, **options})
    rig.all("(train(1), job.save())")
    rig.tidied(1)
    rig.all("train(3)")
    rig.storage.hold()
    return rig.pods


def assert_loaded_from_memory(rig):
    assert rig.all("state.loaded_from") == [str(pod.memory) for pod in rig.pods for _ in pod.ranks]
    assert rig.storage.downloaded == []
    if rig.attempt.policy.path.startswith("s3://"):
        name = rig.records.checkpoint_state.resume.name
        assert all((pod.stage / name).readlink() == pod.memory / name for pod in rig.pods)


def assert_ranks_wait(rig, training, step, stored=False):
    """Checks that the ranks stay although all have written the save and no patience is left."""
    coordinator = rig.pods[0].service.sidecar

    def is_reported(report):
        return any(copy.save.step == step and copy.stored == stored for copy in report.copies)

    until(lambda: all(map(is_reported, coordinator.worker.records.member_reports())))
    for _ in range(2):
        rig.call(coordinator.tasks["protection"]())
        rig.skip(QUICK_STORAGE_PATIENCE_SECONDS)
    assert [rank.step for rank in rig.ranks] == [step] * len(rig.ranks)
    assert not rig.records.checkpoint_state.handed_over
    ended = [future.exception() for future in training if future.done()]
    assert not ended, rig.records.checkpoint_state


def change_a_byte(file: Path):
    with file.open("r+b") as opened:
        opened.write(b"9")


@pytest.mark.parametrize(
    ("worker", "replacement"),
    [
        (0, "late"),
        (1, "early"),
        *(pytest.param(*p, marks=slow) for p in [(0, "early"), (1, "late")]),
    ],
)
def test_a_notice_loses_no_step_and_the_survivors_upload_its_save(rig, worker, replacement):
    leaving = start(rig, ranks=2 - worker)[worker]
    if replacement == "early":
        rig.add_pod(worker)
    rig.storage.downloaded.clear()

    step = rig.hand_over(leaving)

    assert rig.resume() == step > 3
    assert_loaded_from_memory(rig)
    assert rig.commits == [(1, "manual")]
    rig.storage.uploaded.clear()
    rig.storage.release()
    rig.durable(step)
    assert rig.commits == [(1, "manual"), (step, "preemption")]
    assert rig.tallied() == {"manual": 1, "preemption": 1}
    assert len(rig.storage.uploaded) == len(rig.ranks)
    rig.assert_storage_holds(1, step)


def test_the_ranks_do_not_wait_for_the_commit_of_a_large_save(rig, monkeypatch):
    monkeypatch.setattr(protection, "SMALL_SAVE_BYTES", 15)
    monkeypatch.setattr(protection, "QUICK_STORAGE_SECONDS", 3600)
    monkeypatch.setattr(protection, "QUICK_STORAGE_PATIENCE_SECONDS", 3600)
    _, leaving = start(rig)

    _, training = rig.save_for_notice(leaving)

    assert interrupted(training)


def test_a_handover_needs_no_storage_at_all(rig):
    _, leaving = start(rig)
    rig.storage.is_off = True

    step = rig.hand_over(leaving)

    assert rig.resume() == step
    rig.all(f"train({step + 2})")
    rig.storage.release()
    until(lambda: rig.skip(1) or len(rig.commits) == 2)
    rig.all("job.save()")
    rig.durable(step + 2)
    rig.assert_storage_holds(1, step, step + 2)


@slow
def test_the_survivors_upload_while_no_replacement_comes(rig):
    survivor, leaving = start(rig)
    step = rig.hand_over(leaving)
    until(lambda: rig.records.reports[survivor.uid].uploading)

    rig.storage.release()

    until(lambda: not rig.records.reports[survivor.uid].uploading)
    rig.lose(survivor)
    assert rig.resume() == step
    rig.assert_storage_holds(1, step)


@slow
def test_a_job_goes_on_with_fewer_workers_from_a_protected_save(rig):
    first, leaving, last = start(rig, workers=3)
    rig.storage.downloaded.clear()
    step = rig.hand_over(leaving)

    assert rig.resume([first, last]) == step

    assert_loaded_from_memory(rig)
    assert rig.all("len(list(job.checkpoint.directory.glob('weights-*')))") == [3, 3]
    rig.storage.release()
    rig.durable(step)
    rig.assert_storage_holds(1, step)


@slow
@pytest.mark.parametrize("second", [0, 1])
def test_two_handovers_in_a_row_need_nothing_durable_between_them(rig, second):
    start(rig)
    rig.storage.downloaded.clear()
    first_step = rig.hand_over(rig.pods[1])
    assert rig.resume() == first_step
    rig.all(f"train({first_step + 2})")

    step = rig.hand_over(rig.pods[second])

    assert rig.resume() == step > first_step + 2
    assert_loaded_from_memory(rig)
    rig.storage.release()
    rig.durable(step)
    rig.assert_storage_holds(1, step)
    rig.end()
    rig.lose(*rig.pods)
    assert rig.resume() == step


@slow
def test_a_resumed_save_is_protected_again_before_the_next_node_is_lost(rig):
    survivor, leaving = start(rig)
    step = rig.hand_over(leaving)
    assert rig.resume() == step
    until(lambda: {(step, 0), (step, 1)} <= set(rig.pods[1].shards))

    rig.lose(survivor)
    rig.end()

    assert rig.resume() == step
    rig.storage.release()
    rig.durable(step)
    rig.assert_storage_holds(1, step)


@slow
def test_a_periodic_save_that_is_protected_survives_a_node_lost_without_notice(rig):
    start(rig, every_steps=4)
    rig.storage.downloaded.clear()
    rig.all("train(5)")
    assert not rig.protected(4).handed_over

    rig.lose(rig.pods[0])
    rig.end()

    assert rig.resume() == 4
    assert_loaded_from_memory(rig)
    rig.storage.release()
    rig.durable(4)
    rig.assert_storage_holds(1, 4)


@slow
def test_a_durable_checkpoint_is_resumed_from_the_pods_after_one_is_lost(rig):
    survivor, lost = start(rig)
    until(lambda: survivor.shards == [(1, 0), (1, 1)])
    rig.storage.downloaded.clear()

    rig.lose(lost)
    rig.end()

    assert rig.resume() == 1
    assert_loaded_from_memory(rig)


def test_a_notice_for_all_workers_waits_for_the_storage(rig):
    pods, may_commit = start(rig), asyncio.Event()

    async def hold_the_commit(operation, arguments, proceed):
        if operation == "storage write" and arguments[0].endswith(MANIFEST):
            await may_commit.wait()
        return await proceed()

    pods[0].tap = hold_the_commit
    step, training = rig.save_for_notice(*pods)

    if isinstance(rig.place, BucketPlace):  # on a volume, the ranks write it there themselves
        assert_ranks_wait(rig, training, step)
        rig.storage.release()
        assert_ranks_wait(rig, training, step, stored=True)
    rig.call_soon(may_commit.set)

    assert interrupted(training)
    assert rig.commits[-1] == (step, "preemption")
    assert not rig.records.checkpoint_state.handed_over


@slow
@pytest.mark.parametrize("reason", ["suspend", "resize"])
def test_a_notice_during_a_suspension_or_a_resize_waits_for_the_storage(rig, reason):
    _, leaving = start(rig)
    rig.give_notice(leaving)
    step = rig.decision().step
    rig.request(reason, interrupts=True)
    training = rig.begin(f"train({step + 1})")

    assert_ranks_wait(rig, training, step)

    rig.storage.release()
    assert interrupted(training)
    assert rig.commits[-1][0] == step


@slow
@pytest.mark.parametrize("reason", ["suspend", "final"])
def test_a_suspension_and_the_final_save_are_durable_before_the_ranks_exit(rig, reason):
    start(rig)
    step = 5
    if reason == "suspend":
        rig.request(reason, interrupts=True)
        step = rig.decision().step
    training = rig.begin(f"loop({step + (reason == 'suspend')})")
    if isinstance(rig.place, BucketPlace):  # on a volume, the ranks write it there themselves
        assert_ranks_wait(rig, training, step)
        rig.storage.release()

    assert interrupted(training) == (reason == "suspend")

    assert rig.commits[-1] == (step, reason)


@slow
@pytest.mark.parametrize("policy", [{"best": Best("loss", "min")}, {"pinned_steps": (3,)}], ids=str)
def test_a_best_or_pinned_save_survives_a_handover(rig, policy):
    _, leaving = start(rig, keep=1, **policy)
    saving = rig.begin("job.save(metrics={'loss': 1.0})")
    rig.protected(3)
    until(lambda: rig.skip(2) or all(future.done() for future in saving))

    step = rig.hand_over(leaving)

    assert rig.resume() == step
    rig.storage.release()
    rig.durable(step)
    rig.all(f"(train({step + 1}), job.save(metrics={{'loss': 2.0}}))")
    rig.tidied(1)
    rig.assert_storage_holds(3, step + 1)


@slow
def test_a_changed_byte_in_one_copy_is_read_from_another(rig):
    pods = start(rig, workers=3, every_steps=4)
    rig.all("train(5)")
    rig.protected(4)
    rig.end()
    change_a_byte(pods[1].copy_of(4, rank=1))

    assert rig.resume() == 4

    rig.storage.release()
    rig.durable(4)
    rig.assert_storage_holds(1, 4)


def test_a_changed_byte_in_the_only_copy_falls_back_and_never_reaches_the_storage(rig):
    survivor, leaving = start(rig)
    step, training = rig.save_for_notice(leaving)
    rig.await_exit(training)
    change_a_byte(survivor.copy_of(step, rank=1))
    rig.end()
    rig.lose(leaving)
    rig.storage.release()

    assert rig.resume() == 1

    assert not [name for _, name in rig.storage.uploaded[2:] if name.endswith("weights-1")]
    rig.assert_storage_holds(1)


def test_a_byte_that_changes_during_its_writers_upload_fails_the_save(rig):
    _, writer = start(rig, every_steps=4)
    rig.all("train(5)")
    rig.protected(4)
    change_a_byte(writer.copy_of(4, rank=1))

    rig.storage.release()

    assert "weights-1 does not match its checksum" in rig.settled(2).last.error
    rig.all("train(8)")
    rig.durable(8)
    rig.assert_storage_holds(1, 8)


@slow
def test_a_damaged_copy_does_not_come_back_with_new_checksums(rig):
    survivor, leaving = start(rig)
    step = rig.hand_over(leaving)
    change_a_byte(survivor.copy_of(step, rank=0))
    rig.storage.release()
    until(lambda: not any(survivor.memory.glob(f"{FOLDER_PREFIX}step-{step:09d}-*.0-0")))

    assert rig.resume() == 1

    rig.assert_storage_holds(1)


@slow
def test_a_byte_that_changes_while_its_upload_waits_is_not_committed(rig):
    survivor, leaving = start(rig)
    step = rig.hand_over(leaving)
    assert rig.resume() == step
    until(lambda: {(step, 0), (step, 1)} <= set(rig.pods[1].shards))
    for rank in 0, 1:
        change_a_byte(survivor.copy_of(step, rank))

    rig.storage.release()

    rig.durable(step)
    rig.assert_storage_holds(1, step)


def test_a_node_lost_with_the_holder_of_its_copy_falls_back_to_the_durable_checkpoint(rig):
    pods = start(rig, workers=3, every_steps=4)
    rig.all("train(5)")
    rig.protected(4)

    rig.lose(*(pod for pod in pods if (4, 1) in pod.shards))
    rig.end()

    assert len(rig.live) == 1
    assert rig.resume() == 1
    rig.storage.release()
    rig.assert_storage_holds(1)
    until(lambda: all(step == 1 for pod in rig.pods for step, _ in pod.shards))


@slow
def test_a_holder_that_stops_answering_during_the_resume_is_not_waited_for_long(rig):
    _, leaving = start(rig)
    holder = rig.add_pod(1)
    rig.hand_over(leaving)
    holder.kill_sidecar()

    rig.launch_next([rig.pods[0], rig.add_pod(1)])
    joining = rig.begin("join()")
    until(lambda: rig.records.checkpoint_state)
    rig.lose(holder)
    rig.storage.release()

    until(lambda: rig.skip(PEER_PATIENCE_SECONDS) or all(future.done() for future in joining))
    assert rig.resumed(joining) == 1
    rig.assert_storage_holds(1)


@slow
def test_ranks_without_room_save_to_the_storage_and_say_why(rig):
    _, leaving = start(rig, size=1 << 50)
    assert not any(rig.pods[0].memory.glob("step-*"))
    if isinstance(rig.place, VolumePlace):  # a save in a bucket's staging directory is still copied
        until(lambda: rig.report(0).unprotected == shared_memory.NO_ROOM)
    rig.storage.release()

    step, training = rig.save_for_notice(leaving)

    assert interrupted(training)
    until(lambda: rig.commits[-1] == (step, "preemption"))


@slow
def test_a_peer_without_room_leaves_the_save_to_the_storage_and_says_why(rig):
    survivor, leaving = start(rig)
    until(lambda: survivor.shards == [(1, 0), (1, 1)])
    survivor.set_launcher(memory=MemoryBudget(1 << 30, 0, exceeded=True))
    until(lambda: survivor.files == [])

    step, training = rig.save_for_notice(leaving)

    until(lambda: rig.skip(1) or "has no room" in (rig.report(1).unprotected or ""))
    assert rig.report(0).unprotected == "its memory tier is over its budget"
    assert_ranks_wait(rig, training, step)
    rig.storage.release()
    assert interrupted(training)
    assert rig.commits[-1] == (step, "preemption")


@slow
def test_a_copy_that_a_peer_has_dropped_for_lack_of_memory_is_made_again(rig):
    holder, writer = start(rig, every_steps=4)
    rig.all("train(5)")
    rig.protected(4)
    holder.set_launcher(memory=MemoryBudget(1 << 30, 0, exceeded=True))
    until(lambda: (4, 1) not in holder.shards)

    holder.set_launcher(memory=MemoryBudget(1 << 30, 1 << 29, exceeded=False))

    until(lambda: rig.skip(0.2) or (4, 1) in holder.shards)
    rig.lose(writer)
    rig.end()
    assert rig.resume() == 4


@slow
@pytest.mark.parametrize("storage", ["quick", "held", "off"])
def test_memory_does_not_grow_over_many_saves(rig, storage):
    start(rig, every_steps=4, keep=2)
    if storage == "quick":
        rig.storage.release()
    rig.storage.is_off = storage == "off"

    for step in range(4, 44, 4):
        training = rig.begin(f"train({step})")
        until(lambda step=step: rig.skip(0.5) or all((step, 1) in p.shards for p in rig.pods))
        results(training)
        until(
            lambda: all(
                len({f.parent.name.removeprefix(FOLDER_PREFIX)[:14] for f in pod.files}) <= 4
                for pod in rig.pods
            )
        )

    rig.storage.release()
    until(lambda: rig.skip(1) or rig.commits[-1][0] == 40)
    until(lambda: all(pod.shards == [(40, 0), (40, 1)] for pod in rig.pods))
    until(lambda: all(len(pod.files) == 2 for pod in rig.pods))
    until(lambda: len(rig.commits) == 2)
    rig.assert_storage_holds(*(step for step, _ in rig.commits))


class Guillotine:
    """Lets so many of a pod's changes through, and no operation after them."""

    TRANSFERS = ("create_file", "link", "write", "peer put", "peer get", "upload")

    def __init__(self, allowed, pod):
        self.allowed, self.done, self.fallen, self._killed = allowed, [], False, pod.killed

    async def __call__(self, operation, arguments, proceed):
        written = [change.key for change in arguments[1]] if operation == "transact" else []
        is_change = operation.endswith(self.TRANSFERS) or any(
            keys.CHECKPOINT_STATE in key or keys.COMMITS in key for key in written
        )
        self.fallen |= is_change and len(self.done) == self.allowed
        if self.fallen:
            await self._killed.wait()
            raise asyncio.CancelledError
        self.done += [operation] * is_change
        return await proceed()


@slow
@pytest.mark.parametrize("fate", ["restarts", "is lost"])
@pytest.mark.parametrize("role", ["coordinator", "sender", "receiver"])
def test_a_sidecar_is_killed_at_each_point_of_a_handover(tmp_path, role, fate):
    for allowed in itertools.count():
        (folder := tmp_path / str(allowed)).mkdir()
        with PeerRig(folder, VolumePlace(folder / "checkpoints")) as rig:
            coordinator, sender = start(rig)
            receiver = rig.add_pod(1)
            victim = {"coordinator": coordinator, "sender": sender, "receiver": receiver}[role]
            rig.give_notice(sender)
            step = rig.decision().step
            cut = victim.tap = Guillotine(allowed, victim)
            training = rig.begin(f"train({step + 1})")

            def has_exited(rig=rig, training=training):
                return rig.skip(0.2) or all(future.done() for future in training)

            until(lambda cut=cut: cut.fallen or has_exited())
            victim.kill_sidecar()
            victim.tap = untouched
            print("killed after", cut.done)
            if fate == "restarts":
                rig.restart_sidecar(victim)
            else:
                rig.lose(victim)
            goes_on = fate == "restarts" or (victim is receiver and not has_exited())
            if goes_on:
                until(has_exited)
            rig.end()
            rig.lose(*{sender}.intersection(rig.live))
            until(lambda rig=rig: all(p.service.sidecar.worker.is_over for p in rig.live))
            held = {shard for pod in rig.live for shard in pod.shards}

            resumed = rig.resume()

            is_whole = {(step, 0), (step, 1)} <= held
            assert resumed in ([step] if goes_on or is_whole else [1, step])
            rig.storage.release()
            rig.durable(resumed)
            rig.assert_storage_holds(*sorted({1, resumed}))
        if not cut.fallen:
            break
    assert allowed >= 3


@slow
@pytest.mark.parametrize("worker", [0, 1])
def test_a_sidecar_is_killed_at_each_point_of_a_resume_and_its_upload(tmp_path, new_place, worker):
    for allowed in itertools.count():
        (folder := tmp_path / str(allowed)).mkdir()
        with PeerRig(folder, new_place(folder)) as rig:
            step = rig.hand_over(start(rig)[1])
            victim = (pods := rig.replace_lost())[worker]
            cut = victim.tap = Guillotine(allowed, victim)
            rig.launch_next(pods)
            joining = rig.begin("join()")
            until(lambda cut=cut, joining=joining: cut.fallen or all(f.done() for f in joining))
            rig.storage.release()
            until(lambda cut=cut, rig=rig: cut.fallen or not rig.records.checkpoint_state.inherited)
            victim.kill_sidecar()
            victim.tap = untouched
            print("killed after", cut.done)

            rig.restart_sidecar(victim)

            assert rig.resumed(joining) == step
            rig.durable(step)
            assert rig.tallied() == {"manual": 1, "preemption": 1}
            rig.assert_storage_holds(1, step)
        if not cut.fallen:
            break
    assert allowed >= 3
