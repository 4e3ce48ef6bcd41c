"""What is committed, what is kept, and what a save that goes wrong leaves behind."""

import asyncio
import errno
import json
import threading
import zlib
from pathlib import Path

import pytest

from laststep_store.schema import keys
from laststep_store.schema.records import Best
from tests.sidecar.rig import Raised, results, until

LOWEST_LOSS = Best("loss", "min")


def checksums(folder):
    documents = [folder / "laststep.manifest.json", folder / "laststep.checksums.json"]
    listed = [f for d in documents if d.exists() for f in json.loads(d.read_text())["files"]]
    return {file["name"]: file["checksum"] for file in listed}


def save_with_losses(rig, losses, options=""):
    """One a step. The other ranks' numbers must count for nothing."""
    for step, loss in enumerate(losses, 1):
        rig.all(f"(train({step}), job.save({{'loss': -{step} if job.rank else {loss}}}{options}))")
    rig.tidied(len(losses))


def test_the_manifest_describes_the_checkpoint(etcd_rig):
    rig = etcd_rig
    rig.start()
    rig.all("loop(3)")
    manifest = json.loads((rig.folder(3) / "laststep.manifest.json").read_text())
    expected = {"format": 1, "sequence": 1, "attempt": 1, "step": 3, "world_size": 2}
    assert manifest.items() >= {**expected, "reason": "final"}.items()
    assert [file["name"] for file in manifest["files"]] == ["weights-0", "weights-1"]
    assert rig.folder(3).name.endswith(manifest["uuid"])
    assert rig.records.history()[0].uuid == manifest["uuid"]


def test_every_steps_commits_on_schedule_and_keep_deletes_the_older(etcd_rig):
    rig = etcd_rig
    rig.start(every_steps=3, keep=2)
    rig.all("loop(13)")
    rig.tidied(5)
    assert rig.commits == [(12, "periodic"), (13, "final")]
    assert rig.steps_on_disk() == [12, 13]
    assert rig.tallied() == {"periodic": 4, "final": 1}


@pytest.mark.parametrize(("mode", "best"), [("min", 2), ("max", 1)])
def test_the_best_is_kept_in_addition_to_keep(rig, mode, best):
    policy = {"keep": 1, "best": Best("loss", mode)}
    rig.start(**policy)
    save_with_losses(rig, [9, 1, 1, 5])
    assert rig.steps_on_disk() == [best, 4]
    assert rig.restart(**policy) == [4, 4]
    assert rig.all("job.best.step") == [best] * 2
    assert rig.all("int(file_of(job.best).read_text())") == [best] * 2


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_text("00000009")])
def test_a_damaged_best_makes_way_for_the_best_that_is_left(rig, harm, restarted):
    policy = {"keep": 9, "best": LOWEST_LOSS}
    rig.start(**policy)
    save_with_losses(rig, [9, 1, 5])
    assert rig.all("job.best.step") == [2, 2]
    rig.all("loop(4)")
    if restarted:
        rig.restart(**policy)
    harm(rig.folder(2) / "weights-1")

    assert rig.all("job.best.step") == [3, 3]

    [told] = rig.records.checkpoint_state.set_aside
    assert told.startswith(f"{rig.folder(2).name}/weights-1 ")
    until((rig.folder(2) / "laststep.damaged").exists)


@pytest.mark.parametrize("unreadable", [3, 2], ids=["the final one", "the best"])
def test_storage_that_cannot_be_read_does_not_keep_the_ranks_from_the_best(rig, unreadable):
    broken = threading.Event()

    async def failing(operation, arguments, proceed):
        if broken.is_set() and operation == "measure" and f"{unreadable:09d}" in arguments[0]:
            raise OSError(errno.EIO, "Input/output error")
        return await proceed()

    rig.start(keep=9, best=LOWEST_LOSS, tap=failing)
    save_with_losses(rig, [9, 1])
    broken.set()
    rig.all("loop(3)")

    asking = rig.begin("job.best.step")
    if unreadable == 2:
        until(lambda: rig.report(0).waiting and rig.report(0).storage_error)
        until(lambda: rig.skip(61) or rig.records.checkpoint_state.audited)

    assert results(asking) == [2, 2]
    assert rig.records.checkpoint_state.set_aside == ()


def test_retention_deletes_a_link_to_another_runs_checkpoint_and_not_that(rig, tmp_path_factory):
    rig.start(every_steps=1, keep=1)
    rig.all("train(1)")
    rig.tidied(1)
    link = rig.folder(1)
    theirs = link.rename(tmp_path_factory.mktemp("base") / link.name)
    link.symlink_to(theirs)
    files = set(theirs.iterdir())

    rig.all("train(2)")
    rig.tidied(2)

    assert (link.is_symlink(), set(theirs.iterdir())) == (False, files)


def test_only_if_best_keeps_nothing_else(rig):
    rig.start(keep=9, best=LOWEST_LOSS)
    save_with_losses(rig, [5, 6, 4, 4, "float('nan')"], ", only_if_best=True")
    until(lambda: rig.steps_on_disk() == [1, 3])
    assert rig.commits == [(1, "manual"), (3, "manual")]
    assert rig.records.save_metrics.failed_saves == 0


def test_only_if_best_does_not_cancel_another_reason_to_save(rig):
    rig.start(keep=9, best=LOWEST_LOSS, every_steps=2)
    rig.all("loop(3, {s: lambda: job.save({'loss': job.step}, only_if_best=True) for s in (0, 1)})")
    assert [step for step, _ in rig.commits] == [1, 2, 3]


def test_a_pinned_checkpoint_stays_until_it_is_unpinned(rig):
    rig.start(every_steps=1, keep=1)
    rig.all("train(1)")
    rig.tidied(1)
    pin = rig.folder(1) / "laststep.pinned"
    pin.touch()
    rig.all("train(3)")
    rig.tidied(3)
    assert rig.steps_on_disk() == [1, 3]
    pin.unlink()
    rig.all("train(4)")
    rig.tidied(4)
    assert rig.steps_on_disk() == [4]


def test_every_file_has_a_checksum_whoever_wrote_it(rig):
    first, second = rig.start()
    first.run("""
import zlib
def declaring(checkpoint):
    write(checkpoint)
    checkpoint.declare(file_of(checkpoint), 8, zlib.crc32(file_of(checkpoint).read_bytes()))
""")
    second.run("""
def untidy(checkpoint):
    nested = checkpoint.directory / "a folder" / "größer"
    nested.mkdir(parents=True)
    (nested / "secret").touch(0o600)
    (nested / "secret").write_bytes(bytes(range(256)) * 9000)
    (checkpoint.directory / ".empty").touch()
""")
    first.next_save("declaring")
    second.next_save("untidy")
    rig.all("loop(1)")
    rig.tidied(1)
    folder = rig.folder(1)
    assert checksums(folder) == {
        name: f"crc32:{zlib.crc32((folder / name).read_bytes()):08x}"
        for name in ("weights-0", "a folder/größer/secret", ".empty")
    }


def test_no_checkpoint_is_deleted_before_its_successor_is_checksummed(rig):
    rig.start(every_steps=1, keep=1)
    rig.all("train(1)")
    rig.tidied(1)
    refused = []

    async def cannot_read(operation, arguments, proceed):
        if operation == "measure" and len(refused) < 2:
            refused.append(rig.steps_on_disk("laststep.committed"))
            raise OSError("the disk is busy")
        return await proceed()

    rig.pods[1].tap = cannot_read
    rig.all("train(2)")
    rig.tidied(2)
    assert refused == [[1, 2], [1, 2]]
    assert rig.steps_on_disk() == [2]


@pytest.mark.parametrize("write", ["Put", "Delete"], ids=["commit", "delete"])
def test_an_old_attempt_can_neither_commit_nor_delete(etcd_rig, write):
    """Its coordinator freezes just before it acts, and thaws once a successor has started."""
    rig, thawed, outcomes = etcd_rig, asyncio.Event(), []
    (zombie,) = rig.start(workers=1, every_steps=1, keep=1)
    (old,) = rig.pods
    zombie.do("train(1)")
    rig.tidied(1)

    async def freeze(operation, arguments, proceed):
        writes = arguments[1] if operation == "transact" else []
        if not any(keys.COMMITS in w.key and type(w).__name__ == write for w in writes):
            return await proceed()
        if not thawed.is_set():  # It tries again until it has caught up, which must not stop that.
            old.hearing.clear()
        await thawed.wait()
        outcomes.append(await proceed())
        return outcomes[-1]

    old.tap = freeze
    zombie.do("train(2)")
    until(lambda: not old.hearing.is_set())
    rig.start(workers=1, keep=9)
    rig.tidied(0)
    before = rig.commits, sorted(rig.path.rglob("*"))
    rig.call_soon(thawed.set)
    until(lambda: outcomes)
    old.catch_up()
    until(lambda: rig.records.reports[old.uid].token == rig.attempt.token)
    assert not any(outcomes)
    assert (rig.commits, sorted(rig.path.rglob("*"))) == before
    assert rig.steps_on_disk("laststep.committed") == [1, 2], "the successor has adopted step 2"


def test_a_rank_of_an_old_attempt_is_refused(rig):
    rig.start()
    with pytest.raises(Raised, match="an attempt that is over"):
        rig.spawn(0, rig.pods[0], token="earlier").do("join()")


def test_a_users_own_files_are_never_touched(rig):
    look_alike = "step-000000001-3f2b8c1e-7b52-4c57-9a43-6c6173747374"
    own = [rig.path / n for n in ("notes", "step-000000001/a", f"{look_alike}/a", "logs/step-1")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (rank,) = rig.start(workers=1, every_steps=1, keep=1)
    rank.next_save(f"lambda c: (c.directory / 'link').symlink_to({str(rig.path / 'logs')!r})")
    rank.do("train(3)")
    rig.tidied(3)
    assert rig.restart() == [3]
    rig.tidied(0)
    assert [path.read_text() for path in own] == ["mine"] * 4


BAD_SAVES = {
    "raises": ("lambda checkpoint: 1 / 0", None, "ZeroDivisionError"),
    "full disk": ("on_full_disk", None, "No space left on device"),
    "fails later": ("in_background", "set_exception(OSError('gone'))", "gone"),
    "cancelled": ("in_background", "cancel()", "CancelledError"),
    "stuck": ("in_background", None, "given up after 0.3 s"),
}


@pytest.mark.parametrize("kind", BAD_SAVES)
def test_a_bad_save_commits_nothing_names_the_rank_and_the_next_works(rig, kind):
    save, ending, cause = BAD_SAVES[kind]
    _, second = rig.start(every_steps=2, keep=1, timeouts={"save": 0.3} if kind == "stuck" else {})
    rig.all("train(2)")
    second.next_save(save)
    assert rig.all("train(5)") == [5, 5]
    if ending:
        second.do(f"state.pending[0][0].{ending}")
    error = rig.tidied(2).last.error
    assert error.startswith("rank 1: ")
    assert cause in error
    assert rig.commits == [(2, "periodic")]
    until(lambda: rig.steps_on_disk() == [2])
    rig.all("train(6)")
    assert rig.tidied(3).last.error is None
    assert (rig.tallied(), rig.records.save_metrics.failed_saves) == ({"periodic": 2}, 1)
    assert rig.restart() == [6, 6]


@pytest.mark.parametrize("file", ["laststep.manifest.json", "laststep.committed"])
def test_a_disk_that_fills_during_the_commit_commits_nothing(rig, file):
    async def full(operation, arguments, proceed):
        if (
            operation == "write"
            and arguments[0].startswith("step-000000002")
            and file in arguments[0]
        ):
            rig.clock.ahead += 100  # it is tried again for a while
            raise OSError(errno.ENOSPC, "No space left on device")
        return await proceed()

    rig.start(every_steps=1, keep=1)
    rig.pods[0].tap = full
    rig.all("train(2)")
    assert "No space left" in rig.tidied(2).last.error
    assert rig.commits == [(1, "periodic")]
    rig.all("train(3)")
    rig.tidied(3)
    assert rig.restart() == [3, 3]


def test_a_file_name_that_is_not_text_fails_only_that_save(rig):
    (rank,) = rig.start(workers=1, every_steps=1)
    rank.next_save("lambda checkpoint: (checkpoint.directory / os.fsdecode(b'odd-\\xff')).touch()")
    rank.do("train(2)")
    until(lambda: rig.records.checkpoint_state.settled == 2 or rig.pods[0].serving.done())
    assert "odd-" in rig.records.checkpoint_state.outcomes[0].error
    assert rig.commits == [(2, "periodic")]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_save_whose_rank_is_killed_halfway_is_never_resumed(etcd_rig, victim):
    rig = etcd_rig
    ranks = rig.start(every_steps=10)
    rig.all("train(10)")
    rig.settled(1)
    ranks[victim].next_save("lambda checkpoint: (in_background(checkpoint), os._exit(9))")
    rig.begin("train(20)")
    ranks[victim].process.wait()
    until(lambda: rig.report(1 - victim).results)
    torn = rig.folder(20)
    assert rig.restart(every_steps=10) == [10, 10]
    rig.all("train(20)")
    rig.tidied(1)
    assert not torn.exists()
    assert rig.restart() == [20, 20]


@pytest.mark.parametrize("writing", [(0,), (1,), (0, 1)], ids=str)
def test_keep_1_leaves_a_checkpoint_after_a_kill_during_a_background_write(rig, writing):
    ranks = rig.start(every_steps=5, keep=1)
    rig.all("train(5)")
    rig.tidied(1)
    for rank in writing:
        ranks[rank].next_save("in_background")
    rig.all("train(12)")
    until(lambda: rig.report(0).step == rig.report(1).step == 12)
    assert rig.restart(keep=1) == [5, 5]
    until(lambda: rig.steps_on_disk() == [5])


@pytest.mark.parametrize("seen_as", ["absent", "shorter"])
def test_a_commit_waits_for_a_slow_rank_and_outlasts_files_that_appear_late(rig, seen_as):
    async def stale_listing(operation, arguments, proceed):
        """As NFS shows a file of another node while its caches last."""
        outcome = await proceed()
        if operation == "sizes":
            outcome = {name: size for name, size in outcome.items() if name != "weights-1"}
            outcome |= {"weights-1": 4} if seen_as == "shorter" else {}
        return outcome

    first, _ = rig.start(every_steps=5)
    rig.pods[0].tap = stale_listing
    first.next_save("in_background")
    rig.all("train(6)")
    until(lambda: rig.report(1).results)
    assert rig.commits == rig.steps_on_disk("laststep.manifest.json") == []
    first.do("complete()")
    assert rig.tidied(1).set_aside == ()
    assert (rig.commits, rig.tallied()) == ([(5, "periodic")], {"periodic": 1})
    assert all(checksums(rig.folder(5))[f"weights-{rank}"] for rank in (0, 1))
    assert rig.restart() == [5, 5]
