"""Saves that all ranks have finished and nobody has committed: which are adopted, and which go."""

import asyncio
import errno
import json
import os

import pytest

from laststep_common.formats import done_files
from laststep_store.kv.interface import Delete
from laststep_store.schema import keys
from laststep_store.schema.records import Best, Rollback
from tests.sidecar.rig import store_is_down, until, untouched

LOWEST_LOSS = Best("loss", "min")
NOT_FINITE = "lambda checkpoint: (write(checkpoint), checkpoint.mark_not_finite('bias'))"
DECLARING = """
import zlib
def declaring(checkpoint):
    write(checkpoint)
    checkpoint.declare(file_of(checkpoint), 8, zlib.crc32(file_of(checkpoint).read_bytes()))
"""


def train(ranks, step, then="None"):
    """Train, and wait until the last save has its done file."""
    for rank in ranks:
        rank.do(f"(train({step}), {then}, job._checkpointer.finish_write())")


def cut_off(rig):
    """The ranks train on, and their sidecars neither hear nor reach the store."""
    for pod in rig.pods:
        pod.tap = store_is_down
        pod.fall_behind()


def reconnect(rig):
    for pod in rig.pods:
        pod.tap = untouched
        pod.catch_up()


def commit_first_step(rig, **options):
    ranks = rig.start(every_steps=1, **options)
    train(ranks, 1)
    rig.tidied(1)
    return ranks


def lose_patience(ranks):
    for rank in ranks:
        rank.run(
            "laststep._saving.backlog.PATIENCE_SECONDS = 0; "
            "laststep._saving.backlog.POLL_SECONDS = 0.02"
        )


def done_folders(rig):
    return sorted(rig.path.glob(f"{done_files.PREFIX}*"))


@pytest.mark.parametrize("down", [0, 1])
def test_saves_made_while_a_sidecar_is_down_are_adopted(rig, down):
    ranks = commit_first_step(rig, ranks=2)
    rig.pods[down].kill_sidecar()
    train(ranks, 3)
    train(ranks[:3], 4)
    assert rig.commits == [(1, "periodic")]

    assert rig.restart(every_steps=1) == [3, 3]
    assert rig.all("job.checkpoint.world_size") == [4, 4]
    rig.tidied(0)
    until(lambda: rig.steps_on_disk() == [1, 2, 3] and not done_folders(rig))
    assert all(commit.checksummed for commit in rig.records.history())
    assert all(path.is_file() for path in rig.folder(3).iterdir())
    train(rig.ranks, 4)
    rig.tidied(1)
    assert [commit.step for commit in rig.records.history()] == [4, 3, 2]


def test_a_first_save_is_adopted_with_all_that_a_commit_would_hold(rig):
    first, second = rig.start(best=LOWEST_LOSS)
    cut_off(rig)
    first.run("job.train_state.consumed_train_samples = 64")
    second.next_save(NOT_FINITE)
    train(rig.ranks, 1, "job.save({'loss': 0.5})")
    train(rig.ranks, 2, "job.save({'loss': 2 - job.rank})")
    second.run("job._rank.ask_to_stop('diverged')")
    rig.begin("(train(3), job.finish())")
    until(lambda: len(list(rig.path.glob("laststep.done.step-000000003-*/*.done"))) == 2)
    run = first.aside("job._rank.orders.run")
    rig.kill()
    rig.commit(rig.records.transaction().delete("", prefix=True))

    assert rig.restart(best=LOWEST_LOSS) == [3, 3]
    assert rig.all("(job.done, job.train_state.consumed_train_samples)") == [[True, 64]] * 2
    checkpoint_state = rig.records.checkpoint_state
    assert (checkpoint_state.resume.end, checkpoint_state.resume.stop.reason) == (
        "finish",
        "diverged",
    )
    assert (
        checkpoint_state.resume.run,
        checkpoint_state.best.step,
        checkpoint_state.best.metrics,
    ) == (run, 2, {"loss": 2})
    assert [c.not_finite for c in rig.records.history()] == [None, None, "rank 1: bias"]
    assert json.loads((rig.folder(3) / "laststep.manifest.json").read_text())["attempt"] == 1


def test_an_adopted_save_is_resumed_though_a_restore_undoes_its_record(rig):
    ranks = commit_first_step(rig)
    cut_off(rig)
    train(ranks, 2)
    undone = []

    async def restore(operation, arguments, proceed):
        writes = arguments[1] if operation == "transact" else []
        if not undone and any(write.key.endswith(keys.CHECKPOINT_STATE) for write in writes):
            undone.append(rig.key.prefix + keys.COMMITS + rig.folder(2).name)
            await rig.store.transact({}, [Delete(undone[0])])
        return await proceed()

    assert rig.restart(tap=restore) == [2, 2]
    assert undone
    assert [commit.step for commit in rig.records.history()] == [2, 1]


def test_a_save_that_failed_or_is_not_wanted_is_not_adopted(rig):
    ranks = rig.start(best=LOWEST_LOSS)
    cut_off(rig)
    train(ranks, 1, "job.save({'loss': 1}, only_if_best=True)")
    train(ranks, 2, "job.save({'loss': 2}, only_if_best=True)")
    ranks[1].next_save("on_full_disk")
    train(ranks, 3, "job.save()")

    assert rig.restart(best=LOWEST_LOSS) == [1, 1]
    until(lambda: rig.steps_on_disk() == [1] and not done_folders(rig))


@pytest.mark.parametrize("harm", ["changed", "missing", "garbled done file", "old rank"])
def test_an_uncommitted_save_is_resumed_only_if_it_is_proven_whole(rig, harm):
    ranks = commit_first_step(rig)
    cut_off(rig)
    ranks[1].run(DECLARING)
    ranks[1].next_save("declaring")
    if harm == "old rank":
        ranks[1].run("job._checkpointer._backlog.add = lambda *_: None")
    train(ranks, 2)
    if harm == "changed":
        (rig.folder(2) / "weights-1").write_text("00000009")
    elif harm == "missing":
        (rig.folder(2) / "weights-1").unlink()
    elif harm == "garbled done file":
        os.truncate(max(done_folders(rig)[0].iterdir()), 20)

    assert rig.restart() == [1, 1]
    assert len(rig.tidied(0).set_aside) == (harm == "changed")
    until(lambda: rig.steps_on_disk() == ([1, 2] if harm == "changed" else [1]))


@pytest.mark.parametrize("committed", [True, False])
def test_a_zombies_save_never_outranks_a_later_attempts(rig, committed):
    zombies = commit_first_step(rig, workers=1)
    cut_off(rig)
    ranks = rig.start(workers=1, every_steps=1)
    rig.tidied(0)
    if not committed:
        cut_off(rig)
    train(ranks, 2)
    rig.tidied(int(committed))
    train(zombies, 5)

    assert rig.restart() == [2]
    assert rig.all("job.checkpoint.uuid") != [zombies[0].do("state.last.uuid")]
    until(lambda: rig.steps_on_disk() == [1, 2])


def test_a_zombies_save_does_not_undo_a_rollback(rig):
    commit_first_step(rig, workers=1)
    rig.restart(every_steps=1)
    zombies = rig.ranks
    cut_off(rig)
    train(zombies, 2)
    rig.start(workers=1, rollback=Rollback(1))
    assert rig.all("job.step") == [1]
    assert rig.steps_on_disk("laststep.abandoned") == [2], "adopted first, so it is not lost"
    train(zombies, 3)

    assert rig.restart(rollback=Rollback(1)) == [1]


def test_a_save_that_was_swept_while_a_zombie_wrote_it_is_not_adopted(rig):
    (zombie,) = commit_first_step(rig, workers=1)
    cut_off(rig)
    zombie.next_save("lambda c: ((c.directory / 'optimizer').touch(), in_background(c))[1]")
    zombie.do("train(2)")
    rig.start(workers=1)
    until(lambda: rig.steps_on_disk() == [1])
    zombie.do("(state.last.directory.mkdir(), complete(), job._checkpointer.finish_write())")

    assert rig.restart() == [1]


@pytest.mark.parametrize("act", ["manifest", "sweep", "prune"])
def test_a_zombie_cannot_harm_the_save_that_was_adopted_from_it(rig, act):
    zombies = commit_first_step(rig, workers=1, keep=1)
    (old,), frozen, thawed, acted = rig.pods, [], asyncio.Event(), []

    async def freeze(operation, arguments, proceed):
        sealing = operation == "write" and arguments[0].endswith("manifest.json")
        if sealing and act == "sweep":
            rig.clock.ahead += 100
            raise OSError(errno.ENOSPC, "No space left on device")
        if operation == "transact" and not arguments[1]:  # the sweep asks if it may go on
            acted.append(await proceed())
            return acted[-1]
        if not (sealing or (operation == "delete_folder" and frozen == [])):
            return await proceed()
        old.hearing.clear()
        frozen.append(operation)
        await thawed.wait()
        acted.append(await proceed())
        return None

    old.tap = freeze
    train(zombies, 2)
    until(lambda: frozen)
    rig.start(workers=1, keep=1)
    rig.tidied(0)
    if act == "prune":
        lose_patience(zombies)
        train(zombies, 4)
        until(lambda: rig.steps_on_disk() == [2, 4])
    else:
        rig.call_soon(thawed.set)
        until(lambda: False in acted if act == "sweep" else acted)

    assert rig.restart() == [4 if act == "prune" else 2]
    assert rig.records.checkpoint_state.set_aside == ()
    assert (rig.folder(2) / "weights-0").read_text() == "00000002"


def test_a_full_disk_is_swept_to_make_room_for_an_adoption(rig):
    ranks = commit_first_step(rig)
    cut_off(rig)
    train(ranks, 2)
    train(ranks[:1], 3)

    async def full(operation, arguments, proceed):
        if operation == "write" and 3 in rig.steps_on_disk():
            raise OSError(errno.ENOSPC, "No space left on device")
        return await proceed()

    assert rig.restart(tap=full) == [2, 2]


def test_saves_do_not_pile_up_in_an_outage_and_are_settled_as_superseded(rig):
    ranks = commit_first_step(rig, keep=1, best=LOWEST_LOSS, pinned_steps=(3,))
    cut_off(rig)
    lose_patience(ranks)
    train(ranks, 3)
    ranks[0].next_save("lambda c: (write(c), (c.directory / 'laststep.pinned').touch())")
    train(ranks, 4)
    train(ranks, 4, "job.save({'loss': 2})")
    train(ranks, 5, "job.save({'loss': 1})")
    ranks[1].next_save("on_full_disk")
    train(ranks, 6)
    train(ranks[:1], 7)
    until(lambda: rig.steps_on_disk() == [1, 3, 4, 5, 7])
    train(ranks, 9)
    until(lambda: rig.steps_on_disk() == [1, 3, 4, 5, 9])

    reconnect(rig)
    checkpoint_state = rig.tidied(11)
    assert (checkpoint_state.best.metrics, rig.records.save_metrics.failed_saves) == (
        {"loss": 1},
        1,
    )
    assert [step for step, _ in rig.commits] == [3, 4, 5, 9]
    assert [(o.kept, o.error) for o in checkpoint_state.outcomes[-3:-1]] == [(False, None)] * 2
    until(lambda: rig.steps_on_disk() == [3, 4, 5, 9] and not done_folders(rig))


def test_a_save_that_is_deleted_during_its_commit_is_not_committed(rig):
    ranks = commit_first_step(rig, workers=1, keep=1)
    listed, thawed = [], asyncio.Event()

    async def freeze(operation, arguments, proceed):
        if operation == "write" and arguments[0].endswith("manifest.json") and not listed:
            listed.append(rig.folder(2))
            await thawed.wait()
            listed[0].mkdir()  # as if its deletion were not quite finished
        return await proceed()

    rig.pods[0].tap = freeze
    train(ranks, 2)
    until(lambda: listed)
    lose_patience(ranks)
    train(ranks, 3)
    until(lambda: rig.steps_on_disk() == [1, 3])
    rig.call_soon(thawed.set)

    checkpoint_state = rig.tidied(3)
    assert [(o.kept, o.error) for o in checkpoint_state.outcomes] == [
        (k, None) for k in (True, False, True)
    ]
    until(lambda: rig.steps_on_disk() == [3])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_failed_saves_folder_goes_once_it_can_and_holds_up_no_retention(rig, restarted):
    async def busy(operation, arguments, proceed):
        if operation == "delete_folder" and arguments[0].startswith("step-000000002"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return await proceed()

    (rank,) = commit_first_step(rig, workers=1, keep=1)
    rig.pods[0].tap = busy
    rank.next_save("on_full_disk")
    train([rank], 3)
    until(lambda: rig.steps_on_disk() == [2, 3])
    if restarted:
        rig.pods[0].kill_sidecar()
    rig.pods[0].tap = untouched
    if restarted:
        rig.pods[0].start_sidecar()
    until(lambda: rig.steps_on_disk() == [3])


def test_retention_runs_while_a_full_disk_refuses_the_checksums(rig):
    async def full(operation, arguments, proceed):
        if operation == "write" and "checksums" in arguments[0] and 1 in rig.steps_on_disk():
            raise OSError(errno.ENOSPC, "No space left on device")
        return await proceed()

    ranks = commit_first_step(rig, workers=1)
    train(ranks, 2)
    rig.tidied(2)
    rig.pods[0].tap = full
    train(ranks, 3)
    rig.settled(3)
    rig.restart(keep=1, tap=full)
    until(lambda: rig.steps_on_disk() == [3])
