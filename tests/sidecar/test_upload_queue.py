"""Which staged saves a worker uploads, gives up and waits for."""

import itertools
from dataclasses import replace

import pytest

from laststep_common.formats.naming import checkpoint_name, frequent_name
from laststep_common.protocol.messages import Committed, Decision, Save, SaveResult
from laststep_sidecar import results
from laststep_sidecar.storage.shards import Shard
from laststep_sidecar.worker.copies.duties import Duties
from laststep_sidecar.worker.copies.holdings import Held
from laststep_sidecar.worker.uploads.queue import MAX_IRREPLACEABLE, QUICK_SECONDS, UploadQueue
from laststep_store.schema.records import Attempt, Best, CheckpointState, Outcome, Peers, Policy

LATE = QUICK_SECONDS + 1
BEST = Best("loss", "min")


def queue_of(*saves, node_rank=0, **policy):
    attempt = Attempt("job", 1, "token", "running", ("a", "b"), policy=Policy("s3://b", **policy))
    queue = UploadQueue(attempt, node_rank, on_change=lambda _: None)
    queue.observe_results(saves, now=0)
    return queue


def save(ordinal, reason="periodic", interrupts=False, **fields):
    return SaveResult(Save(ordinal, 10 * ordinal, reason, interrupts), staged=True, **fields)


def duties_of(queue, **fields):
    """Returns the duties of the pod that has sealed all of a queue's saves."""
    writer = {"world_size": 2, "token": "token", "attempt": 1, "origin": "", "writer": "a"}
    held = [Held(Shard(key=queue.key_of(r), result=r, **writer), None) for r in queue.to_seal()]
    return Duties("a", held, queue.attempt, queue.checkpoint_state, Peers(), None, **fields)


def may_delete(queue, name, sealed=(), in_memory=False):
    return queue.may_delete(name, sealed, in_memory=in_memory)


def evaluation(ordinal, loss):
    return save(ordinal, "manual", metrics={"loss": loss}, only_if_best=True)


def uploads(make_save, upload_seconds, saves=200, **policy):
    """Return the ordinals that a worker uploads at a save a second, and the most that waited."""
    queue, done_at, most = queue_of(**policy), 0, 0
    for now in range(saves + 5 * upload_seconds):
        if queue.running and now >= done_at:
            queue.finish(queue.running)
        queue.observe_results([make_save(now)] if now < saves else [], now)
        queue.update_advice()
        queue.review((), now)
        if not queue.running and (result := queue.next_to_upload()):
            queue.upload_started(result)
            done_at = now + upload_seconds
        most = max(most, len(queue.waiting))
    return {result.save.ordinal for result in queue.uploaded}, most


@pytest.mark.parametrize("speeds", [(2, 3), (1, 7), (5, 6, 7), (9, 11, 13, 15)])
def test_workers_of_different_speeds_keep_completing_saves_from_a_small_staging_directory(speeds):
    each = [uploads(save, seconds) for seconds in speeds]

    complete = sorted(set.intersection(*(ordinals for ordinals, _ in each)))
    assert (complete[0], complete[-1]) == (0, 199)
    assert max(b - a for a, b in itertools.pairwise(complete)) <= 2 * max(speeds)
    assert max(most for _, most in each) == 3


def test_saves_that_are_kept_only_if_best_do_not_crowd_out_the_timed_ones_or_each_other():
    def alternating(ordinal):
        return save(ordinal) if ordinal % 2 else evaluation(ordinal, loss=-ordinal)

    complete = set.intersection(*(uploads(alternating, n, best=BEST)[0] for n in (3, 5)))

    for parity in 0, 1:
        alike = sorted(ordinal for ordinal in complete if ordinal % 2 == parity)
        assert max(b - a for a, b in itertools.pairwise([0, *alike, 200])) <= 32


def test_the_last_finite_save_is_not_given_up_for_one_that_holds_nan():
    queue = queue_of(save(0), save(1), *(save(n, not_finite="weight") for n in (2, 3)))
    queue.set_outage("away")

    queue.review((), 0)

    assert list(queue.waiting) == [1, 3]


def test_another_worker_keeps_every_requested_save_until_worker_0_has_compared_them():
    saves = [evaluation(n, loss) for n, loss in enumerate([3, 1, 2, 4])]
    first = queue_of(*saves, best=BEST)
    other = queue_of(*(replace(each, metrics={}) for each in saves), node_rank=1, best=BEST)
    other.set_outage("away")
    other.review((), LATE)
    assert (len(other.waiting), other.saves_allowed(LATE, store_is_up=True)) == (4, 4)

    first.update_advice()
    other.observe_records(other.attempt, None, first.advice)
    other.review((), LATE)

    assert list(other.waiting) == [1, 3]


def test_ranks_wait_behind_quick_uploads_and_pinned_saves_but_not_behind_slow_uploads():
    queue = queue_of(save(0))
    assert queue.saves_allowed(0, store_is_up=True) == 1
    assert queue.saves_allowed(0, store_is_up=False) > 1
    assert queue.saves_allowed(LATE, store_is_up=True) > 1

    queue.finish(save(0))
    queue.observe_records(queue.attempt, CheckpointState("token", 1, settled=1), None)
    queue.forget_settled(LATE)
    queue.observe_results([save(1)], LATE)
    assert queue.saves_allowed(LATE, store_is_up=True) > 2

    ordinals = range(MAX_IRREPLACEABLE)
    pinned = queue_of(*map(save, ordinals), pinned_steps=tuple(10 * n for n in ordinals))
    assert pinned.saves_allowed(LATE, store_is_up=True) == MAX_IRREPLACEABLE


def test_a_notice_goes_ahead_of_a_pinned_save_which_is_uploaded_after_it():
    notice = save(2, "preemption", interrupts=True)
    queue = queue_of(save(0), save(1), notice, pinned_steps=(0,))
    queue.upload_started(queue.waiting[0])

    queue.review([Decision(1, 20, "preemption", True, supersedes=True)], 0)

    assert (queue.running, queue.next_to_upload()) == (None, notice)
    assert list(queue.waiting) == [0, 2]


@pytest.mark.parametrize(("pinned", "waiting"), [((), []), ((0,), [0, 1])])
def test_a_blocking_save_fails_in_an_outage_unless_that_would_lose_a_pinned_one(pinned, waiting):
    queue = queue_of(save(0), save(1, "suspend", interrupts=True), pinned_steps=pinned)
    queue.set_outage("away")

    queue.review((), 0)

    assert list(queue.waiting) == waiting
    failures = [result.error for result in queue.to_report() if not result.superseded]
    assert failures == ([] if pinned else ["worker 0: the upload: away"])


def test_a_failure_shows_even_if_another_worker_has_given_the_save_up():
    given_up = save(0, error="superseded", superseded=True)

    assert results.merge([given_up, save(0)]).superseded
    failed = results.merge([given_up, save(0, error="disk full")])
    assert (failed.error, failed.superseded) == ("disk full", False)


def test_a_short_outage_throws_away_neither_a_long_upload_nor_the_final_save():
    suspend = queue_of(save(0, "suspend", interrupts=True))
    final = queue_of(SaveResult(Save(0, 10, "final", end="total")))
    for queue in suspend, final:
        queue.upload_started(queue.waiting[0])
        queue.set_outage("away")
        queue.review((), 600)
        queue.review((), 660)
    assert suspend.running

    for queue in suspend, final:
        queue.review((), 800)

    assert (bool(suspend.waiting), bool(final.running)) == (False, True)


def test_a_notice_without_time_does_not_displace_the_save_that_all_workers_prefer():
    queue = queue_of(*map(save, range(3)), save(3, "preemption", interrupts=True))
    queue.upload_started(queue.waiting[0])

    queue.review([Decision(1, 30, "preemption", True, supersedes=False)], LATE)

    assert (queue.running, list(queue.waiting)) == (save(0), [0, 2, 3])


def test_after_its_attempt_nothing_is_given_up_until_it_is_known_what_can_be_completed():
    queue = queue_of(save(0), save(1), save(2))
    ended = duties_of(queue, is_over=True)
    assert [each.shard.result for each in ended.to_upload()] == [save(2), save(1), save(0)]
    assert ended.to_delete((), short_of_memory=True) == []

    older, whole, partial = (queue.key_of(save(n)) for n in range(3))
    attempt = replace(queue.attempt, number=2, token="next")
    state = CheckpointState("next", 1, ready=True, inherited=(whole.name,))
    later = replace(ended, attempt=attempt, state=state, is_over=False)

    assert [each.shard.key for each in later.to_upload()] == [whole]
    assert later.to_delete((), short_of_memory=False) == [partial, older]


@pytest.mark.parametrize(
    ("peer_copies", "is_refused", "deleted"),
    [("auto", False, [0]), ("auto", True, [1, 0]), ("never", False, [1, 0])],
)
def test_a_skipped_save_takes_room_only_while_it_may_become_protected(
    peer_copies, is_refused, deleted
):
    queue = queue_of(save(0), save(1), save(2), peer_copies=peer_copies)
    duties = duties_of(queue, is_over=False, is_refused=is_refused)

    surplus = duties.to_delete(done_with=(0, 1, 2), short_of_memory=False)

    assert surplus == [queue.key_of(save(ordinal)) for ordinal in deleted]


def test_a_staged_save_that_has_not_been_reported_is_kept_however_far_the_ranks_are_ahead():
    queue = queue_of(save(0), save(1))
    queue.old_folders_listed([])
    at_the_same_step, far_ahead = Save(2, 10, "manual"), Save(5000, 50_000, "periodic")

    for unreported in at_the_same_step, far_ahead:
        assert not may_delete(queue, checkpoint_name("token", unreported))


def test_a_rescue_is_kept_although_the_survivors_have_saved_a_later_step():
    queue = queue_of(save(0), save(1))

    assert not may_delete(queue, frequent_name("token", 9, rescued=True), in_memory=True)
    assert may_delete(queue, frequent_name("earlier", 9, rescued=True), in_memory=True)


def test_a_staged_save_is_deleted_once_it_is_given_up_or_settled_as_failed():
    queue = queue_of(save(0), save(1))
    older, newer = map(queue.name_of, (save(0), save(1)))
    assert not (may_delete(queue, older) or may_delete(queue, newer))

    queue.give_up(save(0))
    queue.fail(save(1), "refused")
    assert may_delete(queue, older)
    # A peer may still take a copy of the newest.
    assert not may_delete(queue, newer) and may_delete(queue, newer, sealed=[newer])

    failed = Outcome(save(1).save, 0, error="refused", kept=False)
    state = CheckpointState("token", 1, settled=2, outcomes=(failed,))
    queue.observe_records(queue.attempt, state, None)
    queue.forget_settled(0)
    assert may_delete(queue, older) and may_delete(queue, newer)


def test_folders_of_earlier_attempts_are_deleted_even_if_their_step_lies_ahead():
    stale, damaged, resumed = (checkpoint_name("old", save(n).save) for n in (9, 8, 7))
    queue = queue_of()
    queue.old_folders_listed([stale, resumed])
    for version, name in enumerate([damaged, resumed], 1):
        state = CheckpointState("token", version, resume=Committed("", name, 0, "manual", 2))
        queue.observe_records(queue.attempt, state, None)

    assert [may_delete(queue, name) for name in (stale, damaged, resumed)] == [True, True, False]


def test_the_best_checkpoint_stays_on_the_disk_where_ranks_load_it_but_not_in_memory():
    queue = queue_of(save(0), save(1))
    name = queue.name_of(save(0))
    state = CheckpointState("token", 1, settled=1, best=Committed("", name, 0, "manual", 2))
    queue.observe_records(queue.attempt, state, None)
    queue.forget_settled(0)

    assert (may_delete(queue, name), may_delete(queue, name, in_memory=True)) == (False, True)
