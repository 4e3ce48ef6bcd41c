"""Whole jobs whose checkpoint path is a bucket."""

import json
import threading
from pathlib import Path

import pytest

from laststep_common.formats import shared_memory
from tests.storage.runs import states
from tests.storage.test_backends import AWKWARD
from tests.storage.trainer import saves_in
from tests.support.wait import until


def test_preemptions_and_kills_change_nothing_even_when_throttled(runs, bucket, proxy):
    files = {f"{name}/{name}": name for name in AWKWARD} | {"empty": ""}
    proxy.inject_once_per_request("throttle", lambda request: "state-" in request.path)

    run = runs(
        bucket,
        *("--preempt-at", "7:1", "--kill-at", "23:0"),
        checkpoint={"everySteps": 10, "keep": 2},
        steps=30,
        files=files,
    )

    assert run.states == states(range(30))
    assert (run.summary["preemptions"], run.summary["failures"]) == (2, 0)
    first, after_notice, after_kill = run.starts
    assert (first, after_notice >= 7, after_kill >= after_notice) == (0, True, True)
    assert bucket.steps() == [20, 30]
    assert {name: bucket.read(f"{bucket.folder(30)}/{name}").decode() for name in files} == files
    assert {request.method for _, request in proxy.faults} >= {"PUT", "GET"}


def test_a_commit_follows_the_upload(runs, bucket, proxy):
    arrived, gate = threading.Event(), threading.Event()

    def hold_worker_1(request):
        if request.method == "PUT" and request.path.endswith("/state-1"):
            arrived.set()
            gate.wait(180)

    proxy.rule = hold_worker_1
    run = runs.start(bucket, checkpoint={"everySteps": 5}, steps=8, hold_at=7)
    assert arrived.wait(180)
    until(lambda: run.journal("held") and any("state-0" in name for name in bucket.snapshot()))

    assert bucket.steps() == []
    gate.set()
    until(lambda: bucket.steps() == [5])
    run.release()
    run.ends()
    puts = [r.path for r in proxy.requests if r.method == "PUT" and bucket.folder(5) in r.path]
    names = [path.rpartition("/")[2] for path in puts]
    sealed = names.index("laststep.manifest.json")
    assert {"state-0", "state-1"} <= set(names[:sealed])
    assert names[sealed + 1] == "laststep.committed"


@pytest.mark.parametrize("refused", ["state-1", "laststep.manifest.json"])
def test_a_failed_upload_commits_nothing_and_the_next_save_works(runs, bucket, proxy, refused):
    def refuse(request):
        doomed = "step-000000010" in request.path and request.path.endswith(refused)
        return "deny" if doomed and request.method == "PUT" else None

    proxy.rule = refuse
    run = runs.start(bucket, checkpoint={"everySteps": 5, "keep": 9}, steps=20, hold_at=17)
    until(lambda: bucket.steps()[-1] == 15 and len(bucket.folders()) == 2)
    run.release()
    run.ends()

    assert bucket.steps() == [5, 15, 20]
    assert ("worker 1: the upload" if refused == "state-1" else "the commit") in run.log
    assert "403" in run.log
    assert run.starts == [0]


@pytest.mark.parametrize(
    ("harm", "name", "problem"),
    [
        ("flip", "state-1", "does not match its checksum"),
        ("delete", "state-0", "is missing"),
        ("flip", "laststep.manifest.json", "does not match the checksum"),
    ],
)
def test_all_ranks_fall_back_from_a_damaged_object(runs, bucket, harm, name, problem):
    options = {"checkpoint": {"everySteps": 5}, "private": True}
    runs(bucket, steps=10, **options)
    path = f"{bucket.folder(10)}/{name}"
    getattr(bucket, harm)(path)

    run = runs(bucket, steps=12, **options)

    assert [[each["step"] for each in run.journal("loaded", r)] for r in (0, 1)] == [[5], [5]]
    assert run.states == states(range(12))
    assert f"{path} {problem}" in run.log
    assert problem in bucket.read(path.replace(name, "laststep.damaged")).decode()


@pytest.mark.parametrize(("peer_copies", "gets"), [("Never", [1, 0, 1]), ("Auto", [0, 0, 0])])
def test_a_worker_fetches_only_what_it_needs(runs, bucket, proxy, peer_copies, gets):
    options = {"checkpoint": {"peerCopies": peer_copies}, "private": True, "files": {"common": "x"}}
    run = runs(bucket, "--preempt-at", "3:1", steps=9, **options)

    assert [run.journal("loaded", rank)[0]["files"] for rank in (0, 1)] == [
        ["common", "state-0"],
        ["common", "state-1"],
    ]
    fetched = [r.path.rpartition("/")[2] for r in proxy.requests if r.method == "GET"]
    # Worker 0 has survived, and still has its own.
    assert [fetched.count(name) for name in ("common", "state-0", "state-1")] == gets

    changed = runs(bucket, checkpoint={"everySteps": 99}, steps=10, private=True)

    assert changed.journal("loaded")[0]["files"] == ["common", "state-0", "state-1"]


def test_a_survivor_and_a_replacement_load_from_memory(runs, bucket):
    script = Path(__file__).with_name("torch_trainer.py")
    run = runs(bucket, "--preempt-at", "3:1", script=script, steps=9)

    assert run.states == [[9], [9]]
    assert [{e["in_memory"] for e in run.journal("read", rank)} for rank in (0, 1)] == [{True}] * 2


def test_objects_written_straight_to_the_url_are_checksummed_too(runs, bucket):
    options = {"checkpoint": {"everySteps": 5}, "direct": True}
    run = runs(bucket, "--preempt-at", "2:1", steps=10, **options)

    assert run.states == states(range(10))
    assert run.journal("loaded", 1)[0]["files"] == []
    listed = json.loads(bucket.read(f"{bucket.folder(10)}/laststep.checksums.json"))["files"]
    assert [file["name"] for file in listed if file["checksum"]] == ["state-0", "state-1"]

    bucket.flip(damaged := f"{bucket.folder(10)}/state-1")
    again = runs(bucket, steps=11, **options)

    assert again.starts == [5]
    assert f"{damaged} does not match its checksum" in again.log


def test_the_best_checkpoint_is_kept_and_every_rank_can_read_it(runs, bucket):
    saving = {"keep": 1, "best": {"metric": "loss"}}
    losses = {2: 3.0, 4: 1.0, 6: 2.0, 12: 1.5}

    run = runs(
        bucket, "--preempt-at", "8:1", checkpoint=saving, steps=14, losses=losses, private=True
    )

    for rank in 0, 1:
        [best] = run.journal("best", rank)
        assert (best["step"], best["states"]) == (4, states(range(4)))
    assert bucket.steps() == [4, 14]


def test_a_damaged_best_is_set_aside_and_not_fetched_for_ever(runs, bucket):
    saving, losses = {"best": {"metric": "loss"}}, {2: 3.0, 4: 1.0}
    runs(bucket, checkpoint=saving, steps=6, losses=losses)
    bucket.flip(damaged := f"{bucket.folder(4)}/state-1")

    run = runs(bucket, checkpoint=saving, steps=6, losses=losses)

    assert [run.journal("best", rank)[0]["step"] for rank in (0, 1)] == [2, 2]
    assert f"{damaged} does not match its checksum" in run.log


def test_a_save_that_is_not_the_best_leaves_nothing_behind(runs, bucket):
    saving, losses = {"best": {"metric": "loss"}}, {2: 2.0, 4: 3.0, 6: 1.0}

    runs(bucket, checkpoint=saving, steps=8, losses=losses, only_if_best=True)

    assert bucket.steps() == [2, 6, 8]
    assert len(bucket.folders()) == 3


def test_saves_wait_for_a_slow_bucket_rather_than_fill_the_staging_directory(runs, bucket, proxy):
    proxy.inject_once_per_request("throttle", lambda request: "state-" in request.path)

    run = runs(bucket, checkpoint={"everySteps": 1}, steps=12)

    # Its own folder, the newest, one in flight, and one that is being deleted.
    assert max(each["beside"] for rank in (0, 1) for each in run.journal("saved", rank)) <= 4


def test_workers_that_write_one_name_differently_commit_nothing(runs, bucket):
    run = runs(bucket, steps=2, clash=True, phase="Failed")

    assert "config.json" in run.log
    assert bucket.steps() == []


@pytest.mark.parametrize("has_memory", [False, True])
def test_neither_the_bucket_nor_a_pod_s_tiers_grow(runs, bucket, tmp_path, monkeypatch, has_memory):
    for name in "notes.txt", "step-000000001-mine/weights":
        bucket.write(name, b"mine")
    (scratch := tmp_path.parent / f"scratch-{has_memory}").mkdir()
    (memory := scratch / "memory").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv(shared_memory.FOLDER_VARIABLE, str(memory) if has_memory else "")

    run = runs.start(bucket, checkpoint={"everySteps": 1, "keep": 2}, steps=21, hold_at=20)

    until(lambda: bucket.steps() == [19, 20])
    until(
        lambda: [saves for tier in scratch.glob("*/*/") if (saves := saves_in(tier))] == [[20]] * 2
    )
    run.release()
    run.ends()
    assert bucket.folders() == ["step-000000001-mine", bucket.folder(20), bucket.folder(21)]
    assert bucket.read("notes.txt") == b"mine"
