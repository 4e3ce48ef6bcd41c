"""Which checkpoint an attempt resumes, whatever has happened to the storage or the store."""

import os
import shutil

import pytest

from laststep_store.schema import keys
from tests.sidecar.rig import results, until, untouched

MANIFEST = "laststep.manifest.json"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def cut(path):
    os.truncate(path, 3)


def garble(path):
    path.write_bytes(b"\xff{[")


def inflate(path):
    os.truncate(path, 20 << 20)


def save_steps(rig, last):
    rig.start(every_steps=1)
    rig.all(f"train({last})")
    rig.tidied(last)
    rig.kill()


def wipe_store(rig):
    rig.commit(rig.records.transaction().delete("", prefix=True))


@pytest.mark.parametrize(
    ("harm", "file"),
    [
        (flip_a_bit, "weights-0"),
        (flip_a_bit, "weights-1"),
        (cut, "weights-1"),
        (os.unlink, "weights-1"),
        (flip_a_bit, MANIFEST),
        (garble, MANIFEST),
        (inflate, MANIFEST),
        (os.unlink, MANIFEST),
        (garble, "laststep.checksums.json"),
    ],
)
def test_all_ranks_fall_back_together_and_the_file_is_named(rig, harm, file):
    save_steps(rig, 2)
    bad = rig.folder(2)
    harm(bad / file)
    assert rig.restart(every_steps=1, keep=1) == [1, 1]
    (why,) = rig.records.checkpoint_state.set_aside
    assert f"{bad.name}/{file}" in why
    rig.all("train(3)")
    rig.tidied(2)
    assert (bad / "weights-0").exists(), "the bad one is kept aside"
    assert rig.commits == [(3, "periodic")]


def test_a_resume_falls_back_past_several_damaged_checkpoints(etcd_rig):
    rig = etcd_rig
    save_steps(rig, 3)
    cut(rig.folder(3) / "weights-0")
    flip_a_bit(rig.folder(2) / "weights-1")
    assert rig.restart() == [1, 1]
    assert len(rig.records.checkpoint_state.set_aside) == 2


def test_if_none_loads_the_job_fails_and_says_why_in_every_later_attempt(rig):
    save_steps(rig, 2)
    flip_a_bit(rig.folder(1) / "weights-0")
    garble(rig.folder(2) / MANIFEST)
    for _ in range(2):
        rig.launch()
        joining = rig.begin("join()")
        fatal = rig.fatal()
        assert "none can be loaded" in fatal
        assert "weights-0" in fatal
        assert MANIFEST in fatal
        until(lambda: rig.report(0).joined and rig.report(1).joined)
        assert not any(future.done() for future in joining)
        rig.kill()
        wipe_store(rig)


@pytest.mark.parametrize("witness", ["the store", "the status"])
def test_it_never_starts_from_zero_silently_when_the_checkpoints_are_gone(rig, witness):
    save_steps(rig, 1)
    shutil.rmtree(rig.path)
    if witness == "the status":
        wipe_store(rig)
    rig.launch(must_resume=witness == "the status")
    assert "none can be loaded" in rig.fatal()


def test_a_wiped_store_loses_no_checkpoint(etcd_rig):
    rig = etcd_rig
    save_steps(rig, 3)
    before = rig.records.history()
    wipe_store(rig)
    assert rig.restart() == [3, 3]
    assert rig.records.history() == before


def test_a_restored_store_loses_no_checkpoint(rig):
    save_steps(rig, 1)
    backup = rig.records.raw
    rig.restart(every_steps=1, keep=1)
    rig.all("train(3)")
    rig.tidied(2)
    rig.kill()
    transaction = rig.records.transaction().delete("", prefix=True)
    for name, value in backup.items():
        transaction.put(name, value)
    rig.commit(transaction)
    assert rig.restart() == [3, 3]
    assert (rig.commits, rig.records.checkpoint_state.set_aside) == ([(3, "periodic")], ())


def test_order_comes_from_the_sequence_number_not_from_step_name_or_time(rig):
    save_steps(rig, 3)
    newest = rig.folder(3)
    hidden = newest.rename(rig.path / "elsewhere")
    assert rig.restart() == [2, 2]
    rig.all("job.save()")
    rig.tidied(1)
    (latest,) = set(rig.all("state.last.uuid"))
    rig.kill()
    hidden.rename(newest)
    for path in (newest, *newest.iterdir()):
        path.touch()
    wipe_store(rig)
    assert rig.restart() == [2, 2]
    assert rig.all("job.checkpoint.uuid") == [latest] * 2


@pytest.mark.parametrize("other", [{"name": "other"}, {"namespace": "other"}], ids=str)
def test_a_path_that_another_job_owns_is_refused_and_left_alone(rig, other):
    save_steps(rig, 1)
    owner, before = rig.key, {path: path.stat().st_mtime_ns for path in rig.path.rglob("*")}
    rig.key = keys.JobKey(**vars(owner) | other)
    rig.launch()
    assert f"belongs to the job {owner}" in rig.fatal()
    assert {path: path.stat().st_mtime_ns for path in rig.path.rglob("*")} == before


def test_leftovers_of_dead_attempts_are_swept(rig):
    first, _ = rig.start(every_steps=1)
    rig.all("train(1)")
    rig.settled(1)
    first.do("train(4)")
    assert rig.steps_on_disk() == [1, 2, 3, 4]
    assert rig.restart() == [1, 1]
    until(lambda: rig.steps_on_disk() == [1])


def test_another_world_size_resumes_and_is_told_the_old_one(rig):
    save_steps(rig, 2)
    assert rig.restart(workers=1) == [2]
    assert rig.all("(job.world_size, job.checkpoint.world_size)") == [[1, 2]]


def test_a_file_that_only_one_worker_cannot_see_condemns_nothing(rig):
    save_steps(rig, 2)

    async def blind(operation, arguments, proceed):
        return None if operation == "measure" else await proceed()

    rig.launch()
    rig.pods[1].tap = blind
    joining = rig.begin("join()")
    until(lambda: rig.report(1).storage_error)
    rig.skip(60)
    until(lambda: rig.report(1).findings and rig.report(1).findings.missing)
    rig.pods[1].tap = untouched

    results(joining)
    assert rig.all("job.step") == [2, 2]
    assert rig.steps_on_disk("laststep.damaged") == []


def test_a_checkpoint_that_has_lost_its_marker_is_reported_and_never_swept(rig):
    save_steps(rig, 2)
    unmarked = rig.folder(2)
    (unmarked / "laststep.committed").unlink()
    wipe_store(rig)

    assert rig.restart() == [1, 1]
    assert rig.tidied(0).spared == (unmarked.name,)
    assert rig.restart() == [1, 1]
    rig.tidied(0)
    assert (unmarked / "weights-1").exists()


def test_a_resume_reads_a_checkpoint_once_to_verify_it_and_for_its_missing_checksums(rig):
    read = []

    async def unreadable(operation, arguments, proceed):
        if operation == "measure":
            raise OSError("not now")
        return await proceed()

    async def counting(operation, arguments, proceed):
        if operation == "measure":
            read.append(arguments[0].rpartition("/")[2])
        return await proceed()

    rig.start(every_steps=1)
    for pod in rig.pods:
        pod.tap = unreadable
    rig.all("train(1)")
    rig.settled(1)
    rig.kill()
    rig.launch(tap=counting)
    rig.all("join()")

    until(lambda: rig.records.history()[0].checksummed)
    assert sorted(read) == ["weights-0", "weights-1"]
