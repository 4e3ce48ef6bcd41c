"""Real sidecars and ranks with a bucket that is away or slow, or with no store."""

import dataclasses
import secrets
import threading

import pytest

from laststep_common.formats import done_files
from laststep_common.formats.naming import checkpoint_name
from laststep_common.protocol.messages import Save
from laststep_sidecar.storage.backends import parallel
from laststep_sidecar.storage.locations import open_repository
from laststep_sidecar.storage.manifest import FOLDER_NAME, step_of
from laststep_store.kv.interface import Outage
from laststep_store.schema import keys
from laststep_store.schema.records import Best, Request
from tests.sidecar.rig import Pod, Rig, interrupted, results, store_is_down, until, untouched


class BucketRig(Rig):
    def __init__(self, path, bucket):
        super().__init__(path)
        self.bucket = bucket

    def open_repository(self, path, pod):
        return open_repository(path)

    def launch(self, **options):
        return super().launch(path=self.bucket.url, **options)

    def worker(self, number):
        return self.pods[number].service.sidecar.worker

    def heard(self, saves):
        """Wait until every sidecar knows of this many saves."""
        workers = range(len(self.pods))
        until(lambda: all(self.worker(n).queue.next_ordinal >= saves for n in workers))

    def staged(self, number):
        """Returns the steps of the saves that take up room in a pod's staging directory."""
        found = (FOLDER_NAME.search(path.name) for path in self.pods[number].stage.iterdir())
        return sorted(map(step_of, {match[0] for match in found if match}))

    def in_bucket(self):
        return sorted(map(step_of, filter(FOLDER_NAME.fullmatch, self.bucket.folders())))

    def soon(self, condition):
        """Wait for a condition while the sidecars' clock runs fast."""
        return until(lambda: condition() or self.skip(0.5))

    def storage_errors(self):
        return [report.storage_error for report in self.records.member_reports()]

    def lose_store(self):
        for pod in self.pods:
            pod.tap = store_is_down
            pod.fall_behind()
            self.call_soon(lambda pod=pod: pod.service.sidecar.observe_store(Outage("cut off")))

    def next_attempt(self, survivors):
        """Start an attempt in which these workers keep their pods, and have its ranks join."""
        for rank in self.ranks:
            rank.kill()
        old = self.pods
        for number, pod in enumerate(old):
            if number not in survivors:
                pod.close()
        self.pods = [pod if n in survivors else Pod(self, n) for n, pod in enumerate(old)]
        self.attempt = attempt = dataclasses.replace(
            self.attempt,
            number=next(self._numbers),
            token=secrets.token_hex(8),
            members=tuple(pod.uid for pod in self.pods),
        )
        transaction = self.records.transaction().put(keys.ATTEMPT, attempt)
        self.commit(transaction.put(keys.TOKEN, attempt.token.encode()))
        for pod in self.pods:
            self._cleanup.callback(pod.close)
            pod.set_launcher(token=attempt.token, running=True)
            until(lambda pod=pod: pod.service.sidecar.worker.is_in(attempt))
        self.ranks = [self.spawn(number, pod) for number, pod in enumerate(self.pods)]
        return self.begin("join()")


class Hold:
    """A rule for the proxy that keeps some requests waiting until `release`."""

    def __init__(self, when):
        self._when, self._released = when, threading.Event()

    def __call__(self, request):
        if self._when(request):
            self._released.wait(120)

    def release(self):
        self._released.set()


def upload_of(step, file="weights-"):
    return lambda r: r.method == "PUT" and f"/step-{step:09d}-" in r.path and file in r.path


@pytest.fixture
def rig(tmp_path, bucket, proxy):
    with BucketRig(tmp_path / "unused", bucket) as rig:
        yield rig


@pytest.fixture
def hold(rig, proxy):
    def holding(when):
        proxy.rule = rule = Hold(when)
        rules.append(rule)
        return rule

    rules = []
    yield holding
    for rule in rules:
        rule.release()


def refuse(rig, proxy):
    """Have the bucket refuse every request, and wait until worker 0 has noticed."""
    proxy.rule = lambda request: "deny"
    rig.soon(lambda: rig.storage_errors()[0])


def mend(rig, proxy):
    proxy.rule = lambda request: None
    rig.soon(lambda: not any(rig.storage_errors()))


def test_an_outage_between_saves_is_reported_and_its_end_too(rig, proxy):
    rig.start()

    refuse(rig, proxy)

    assert "403" in rig.storage_errors()[0]
    mend(rig, proxy)
    assert list(rig.bucket.snapshot()) == ["laststep.owner.json"]


def test_ranks_train_through_an_outage_and_the_newest_save_is_committed_after_it(rig, proxy):
    rig.start(ranks=2, every_steps=1)
    refuse(rig, proxy)

    assert rig.all("train(20)") == [20] * 4

    until(lambda: rig.staged(0) == rig.staged(1) == [20])
    mend(rig, proxy)
    rig.settled(20)
    assert (rig.commits, rig.records.save_metrics.failed_saves) == ([(20, "periodic")], 0)
    assert rig.restart(ranks=2) == [20] * 4


def test_a_bucket_that_hangs_is_reported_and_holds_no_rank_up(rig, hold, monkeypatch):
    rig.start(every_steps=1)
    silence = hold(lambda request: request.method == "PUT")
    rig.all("train(1)")
    until(lambda: rig.worker(0).queue.running and rig.worker(1).queue.running)
    monkeypatch.setattr(parallel, "PROBE_TIMEOUT_SECONDS", 0.5)

    training = rig.begin("train(9)")

    rig.soon(lambda: all(rig.storage_errors()))
    assert "no answer within" in rig.storage_errors()[1]
    assert results(training) == [9, 9]
    until(lambda: rig.staged(0) == rig.staged(1) == [1, 9])
    monkeypatch.setattr(parallel, "PROBE_TIMEOUT_SECONDS", 10)
    silence.release()
    rig.soon(lambda: rig.commits == [(1, "periodic"), (9, "periodic")])


@pytest.mark.slow
def test_an_outage_between_the_upload_and_the_commit_does_not_fail_the_save(rig, proxy):
    def refuse_from_the_manifest_on(request):
        return "deny" if proxy.faults or request.path.endswith("manifest.json") else None

    rig.start(every_steps=1)
    proxy.rule = refuse_from_the_manifest_on
    rig.all("train(1)")

    rig.soon(lambda: rig.clock.ahead > 30 and rig.storage_errors()[0])

    mend(rig, proxy)
    assert rig.settled(1).last.kept


def test_a_slow_worker_skips_saves_and_what_the_others_uploaded_of_them_is_deleted(rig, hold):
    rig.start(every_steps=1, keep=9)
    slow = hold(upload_of(1, "weights-1"))

    training = rig.begin("train(12)")

    rig.soon(lambda: all(future.done() for future in training))
    until(lambda: rig.staged(1) == [1, 9, 12])  # the save of step 9 has the ordinal 8
    assert not any(rig.storage_errors())
    slow.release()
    rig.tidied(12)
    assert [step for step, _ in rig.commits] == [1, 9, 12]
    until(lambda: rig.in_bucket() == [1, 9, 12])
    assert rig.records.save_metrics.failed_saves == 0


def test_the_best_and_a_pinned_save_outlast_an_outage(rig, proxy):
    rig.start(best=Best("loss", "min"), pinned_steps=(5,), keep=9)
    refuse(rig, proxy)

    for step, loss in enumerate([5, 4, 1, 3, 6, 7, 2, 8], 1):
        rig.all(f"train({step})")
        # Only rank 0 knows the loss.
        results(
            [r.begin(f"job.save({{'loss': {loss}}} if job.rank == 0 else {{}})") for r in rig.ranks]
        )
        rig.skip(3)

    until(lambda: rig.staged(0) == rig.staged(1) == [3, 5, 8])
    mend(rig, proxy)
    assert rig.all("job.best.step") == [3, 3]
    assert [step for step, _ in rig.commits] == [3, 5, 8]


def test_an_interrupting_save_fails_in_an_outage_and_is_made_again_after_it(rig, proxy):
    rig.start(every_steps=1)
    refuse(rig, proxy)
    rig.all("train(3)")
    rig.request("suspend", interrupts=True)
    step = rig.decision().step

    training = rig.begin(f"train({step})")

    rig.soon(lambda: all(future.done() for future in training))
    assert results(training) == [step, step]
    assert "403" in rig.records.checkpoint_state.last.error
    mend(rig, proxy)
    again = rig.soon(lambda: rig.records.rounds.interruption).step
    assert interrupted(rig.begin(f"train({again})"))
    assert rig.commits == [(again, "suspend")]


@pytest.mark.parametrize(("seconds_left", "steps"), [(600, [1, 5]), (0, [1, 2, 5])])
def test_a_notice_cancels_the_upload_under_way_if_its_own_save_has_time(
    rig, hold, seconds_left, steps
):
    rig.start(every_steps=1, keep=9)
    rig.all("train(1)")
    rig.settled(1)
    slow = hold(upload_of(2))
    training = rig.begin("train(4)")
    rig.soon(lambda: all(future.done() for future in training))
    deadline = rig.clock.time() + seconds_left
    notice = Request("notice", "preemption", rig.attempt.token, True, deadline=deadline)
    rig.commit(rig.records.transaction().put(keys.REQUESTS + "notice", notice))
    assert rig.decision().step == 5

    training = rig.begin("train(5)")

    if 2 in steps:
        rig.heard(5)
        slow.release()
    assert interrupted(training)
    assert [step for step, _ in rig.commits] == steps


def test_without_a_store_uploads_go_on_and_nothing_fills_and_the_newest_is_adopted(rig):
    rig.start(every_steps=1, keep=2)
    rig.lose_store()

    for step in range(1, 10):
        rig.all(f"train({step})")
        rig.heard(step)
        until(lambda: not (rig.worker(0).queue.waiting or rig.worker(1).queue.waiting))

    rig.soon(lambda: rig.in_bucket() == [8, 9])
    until(lambda: rig.staged(0) == rig.staged(1) == [9])
    assert rig.commits == []
    assert rig.restart() == [9, 9]


@pytest.mark.slow
def test_saves_of_a_store_outage_are_settled_after_it_also_by_restarted_sidecars(rig):
    rig.start(every_steps=1, keep=2)
    rig.lose_store()
    for step in range(1, 8):
        rig.all(f"train({step})")
        rig.heard(step)
        until(lambda: not (rig.worker(0).queue.waiting or rig.worker(1).queue.waiting))
    rig.soon(lambda: rig.in_bucket() == [6, 7])

    for pod in rig.pods:
        pod.kill_sidecar()
        pod.tap = untouched
        pod.catch_up()
        pod.start_sidecar()

    rig.settled(7)
    assert (rig.commits[-1], rig.records.save_metrics.failed_saves) == ((7, "periodic"), 0)
    assert rig.restart() == [7, 7]


@pytest.mark.slow
def test_survivors_finish_the_upload_of_an_attempt_that_has_ended(rig, proxy):
    rig.start(every_steps=5)
    refuse(rig, proxy)
    rig.all("train(5)")
    rig.heard(1)

    joining = rig.next_attempt(survivors={0, 1})

    mend(rig, proxy)
    assert results(joining) == [5, 5]


def test_a_save_that_was_staged_while_the_sidecar_was_down_is_adopted(rig):
    rig.start(every_steps=5)
    rig.pods[1].kill_sidecar()
    rig.all("train(10)")
    until(lambda: len(list(rig.pods[1].stage.glob(f"{done_files.PREFIX}*10-*/*.done"))) == 1)
    until(lambda: [each.save.step for each in rig.worker(0).queue.uploaded][-1:] == [10])
    rig.ranks[1].kill()
    rig.pods[1].start_sidecar()
    until(lambda: rig.worker(1).queue)

    assert results(rig.next_attempt(survivors={1})) == [10, 10]


@pytest.mark.slow
def test_no_attempt_waits_for_the_upload_of_a_save_that_a_lost_worker_had_not_uploaded(rig, hold):
    rig.start(every_steps=5)
    rig.all("train(5)")
    rig.settled(1)
    hold(upload_of(10))
    rig.all("train(10)")
    rig.heard(2)

    assert results(rig.next_attempt(survivors={0})) == [5, 5]


WITHOUT_STAGED = """
from laststep_common.protocol import codec
fields = codec._fields
codec._fields = lambda message: {k: v for k, v in fields(message).items() if k != "staged"}
"""


def test_the_saves_of_ranks_that_do_not_say_where_they_wrote_are_uploaded(rig):
    for rank in rig.start(every_steps=1):
        rank.run(WITHOUT_STAGED)

    rig.all("train(1)")

    assert rig.settled(1).last.kept
    assert rig.bucket.read(f"{rig.bucket.folder(1)}/weights-1") == b"00000001"


def test_a_save_that_no_bucket_can_hold_is_not_taken_for_a_passing_failure(rig):
    rig.start()
    rig.ranks[1].next_save("lambda checkpoint: (checkpoint.directory / 'last').symlink_to('x')")

    rig.begin("loop(1)")

    assert "last is a symbolic link" in rig.fatal()


def test_a_survivor_deletes_what_an_earlier_attempt_staged_even_for_a_later_step(rig):
    rig.start()
    stale = rig.pods[0].stage / checkpoint_name(rig.attempt.token, Save(0, 99, "manual"))
    stale.mkdir(parents=True)

    results(rig.next_attempt(survivors=[0]))

    until(lambda: not stale.exists())
