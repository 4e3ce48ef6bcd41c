"""The public API in a TrainingJob: real ranks and real sidecars."""

import pytest

from laststep_store.schema.records import Best
from tests.sidecar.rig import Raised, interrupted, results, store_is_down, until, untouched


def test_join_waits_for_every_rank(rig):
    first, second = rig.launch(best=Best("loss", "min"))
    joining = first.begin("join()")
    until(lambda: rig.report(0).joined and rig.tidied(0))
    assert not joining.done()
    second.do("join()")
    results([joining])
    described = rig.all("(job.rank, job.world_size, job.step, job.checkpoint, job.done, job.best)")
    assert described == [[rank, 2, 0, None, False, None] for rank in (0, 1)]


def test_step_adopts_a_run_only_while_there_is_no_checkpoint(rig):
    for resumed, total in ((100, 102), (102, 103)):
        (rank,) = rig.launch(workers=1)
        assert rank.do("join(step=100)") == resumed
        assert rank.do(f"loop({total})") == list(range(resumed, total))
        rig.kill()


def test_save_and_load_are_given_a_description_of_the_checkpoint(rig):
    described = (
        "[(isinstance(c.directory, Path), c.directory, c.url, c.step, c.reason) for c in %s]"
    )
    (rank,) = rig.start(workers=1, every_steps=2)
    rank.do("train(2)")
    assert not rank.do("state.last.blocking")
    rank.do("(train(3), job.finish())")
    assert rank.do("state.last.blocking")
    expected = [[True, str(rig.folder(3)), str(rig.folder(3)), 3, "final"]]
    assert rank.do(described % "[state.last]") == expected
    rig.restart()
    assert rig.ranks[0].do(described % "[job.checkpoint]") == expected


def test_result_is_called_once_done_while_training_goes_on(rig):
    (rank,) = rig.start(workers=1, every_steps=2)
    rank.next_save("in_background")
    assert rank.do("train(3)") == 3
    rank.aside("complete()")
    rig.settled(1)
    assert rig.restart() == [2]


@pytest.mark.parametrize("extra", ["", "cancel = lambda self: False"], ids=["plain", "cancellable"])
def test_result_is_otherwise_called_on_the_training_thread_at_a_shared_step(rig, extra):
    (rank,) = rig.start(workers=1, every_steps=3)
    rank.run(f"""
calls = []
class Collective:
    def done(self):
        return False
    def result(self):
        calls.append((job.step, threading.current_thread() is threading.main_thread()))
    {extra}
""")
    rank.next_save("lambda checkpoint: write(checkpoint) or Collective()")
    rank.do("loop(7)")
    assert rank.do("calls") == [[6, True]]
    assert [step for step, _ in rig.commits] == [3, 6, 7]


def test_an_interruption_that_is_caught_is_raised_again(rig):
    (rank,) = rig.start(workers=1)
    rig.notice()
    rig.decision()
    for call in ("loop(9)", "job.advance()", "job.save()", "job.finish()"):
        assert interrupted([rank.begin(call)])
    assert (rank.step, rank.do("job.done"), rig.commits) == (1, False, [(1, "preemption")])


def test_done_is_true_after_finish_and_on_resuming_from_it(rig):
    rig.start()
    assert rig.all("(train(3), job.finish(), job.finish(), job.done)[-1]") == [True] * 2
    assert rig.restart() == [3, 3]
    assert rig.all("(job.done, loop(9))") == [[True, []]] * 2
    assert rig.commits == [(3, "final")]


@pytest.mark.parametrize(("total", "steps"), [(2, []), (3, []), (5, [3, 4])])
def test_only_a_larger_total_continues_a_run_that_reached_its_end(rig, total, steps):
    rig.start(workers=1)
    rig.all("loop(3)")
    rig.restart()
    assert rig.all(f"(loop({total}), job.done)") == [[steps, True]]
    assert rig.commits == [(3, "final"), *[(total, "final")] * bool(steps)]


def test_a_notice_on_the_last_step_interrupts_and_the_next_attempt_is_done(rig):
    rig.start(workers=1)
    rig.all("train(2)")
    rig.notice()
    rig.decision()
    assert interrupted(rig.begin("loop(3)"))
    assert rig.restart() == [3]
    assert rig.all("(job.done, loop(3))") == [[True, []]]


def test_a_break_on_all_ranks_is_a_finish(rig):
    for rank in rig.start():
        training = rank.begin("for step in job.steps():\n if step == 4: break", mode="exec")
    results([training])
    assert (rig.all("job.done"), rig.commits) == ([True] * 2, [(4, "final")])


def test_an_exception_in_the_loop_saves_nothing(rig):
    (rank,) = rig.start(workers=1)
    with pytest.raises(Raised, match="ZeroDivisionError"):
        rank.do("loop(9, {4: lambda: 1 / 0})")
    assert (rank.do("job.done"), rank.saves) == (False, [])


def test_a_break_whose_checkpoint_cannot_be_saved_ends_the_process(rig):
    (rank,) = rig.start(workers=1)
    rank.next_save("lambda checkpoint: checkpoint.no_such_attribute")
    rank.begin("for step in job.steps(): break", mode="exec")
    assert rank.process.wait(30) == 1


@pytest.mark.parametrize("other_at", [4, 5], ids=["level", "one on"])
def test_all_ranks_leave_two_steps_after_one_ranks_stop(rig, other_at):
    first, second = rig.start()
    first.do(f"train({other_at})")
    second.do("(train(4), job.stop('converged'))")
    assert rig.records.rounds.decisions[0].stop == "converged"
    assert rig.all("(train(99), job.done, job.advance())") == [[6, True, False]] * 2
    assert rig.commits == [(6, "stop")]
    assert rig.restart() == [6, 6]
    assert rig.all("loop(99)") == [[], []]


def test_stops_asked_for_by_several_ranks_merge_into_one(rig):
    rig.start()
    rig.all("(train(4), job.stop(f'rank {job.rank}'))")
    assert rig.all("train(99)") == [6, 6]
    assert rig.commits == [(6, "stop")]


def test_a_stop_in_the_last_iteration_adds_no_step(rig):
    rig.start(workers=1)
    assert rig.all("loop(3, {2: job.stop})") == [[0, 1, 2]]
    assert [step for step, _ in rig.commits] == [3]


def test_save_takes_effect_when_the_iteration_ends_and_otherwise_at_once(rig):
    (rank,) = rig.start(workers=1, keep=9)
    assert rank.do("(train(1), job.save(), list(state.saves))[-1]") == [[1, "manual"]]
    rank.do("(loop(4, {2: lambda: job.save({'loss': 1})}), job.save())")
    assert rig.commits == [(1, "manual"), (3, "manual"), (4, "final"), (4, "manual")]
    assert (rig.folder(3) / "weights-0").read_text() == "00000003"
    assert rig.restart() == [4]
    assert rig.all("job.done") == [True]


def test_best_is_the_same_on_all_ranks_when_only_rank_0_gives_metrics(rig):
    first, second = rig.start(best=Best("loss", "min"))
    second.do("(train(1), job.save())")
    asked = second.begin("job.best and job.best.metrics")
    until(lambda: rig.report(1).results)
    assert first.do("(train(1), job.save({'loss': 0.5}), job.best.metrics)[-1]") == {"loss": 0.5}
    assert results([asked]) == [{"loss": 0.5}]


def test_best_ignores_what_was_only_reported(rig):
    rig.start(workers=1, every_steps=1, best=Best("loss", "min"))
    rig.all("(job.report(loss=0.1), loop(2))")
    assert rig.all("job.best") == [None]


def test_report_is_coalesced_and_never_blocks(rig):
    (rank,) = rig.start(workers=1)
    rig.pods[0].tap = store_is_down
    rank.do("any(job.report(loss=number, odd=float('nan')) for number in range(20_000))")
    rig.pods[0].tap = untouched
    until(lambda: rig.report(0).metrics == {"loss": 19_999})


def test_report_does_not_wait_for_a_number_that_is_still_on_a_device(rig):
    (rank,) = rig.start(workers=1)
    rank.run("""
computed = threading.Event()
class OnDevice:
    def __float__(self):
        return computed.wait() and 0.25
job.report(loss=OnDevice())
""")
    rank.do("loop(2)")
    rank.do("computed.set()")
    until(lambda: rig.report(0).metrics == {"loss": 0.25})


def test_a_section_shows_for_as_long_as_it_lasts(rig):
    (rank,) = rig.start(workers=1)
    rank.run("train(1); section = job.section('eval'); section.__enter__()")
    until(lambda: rig.report(0).activities == ("section:eval",))
    rank.do("section.__exit__(None, None, None)")
    until(lambda: rig.report(0).activities == ("step",))


def test_train_state_travels_with_the_checkpoint(rig):
    for rank in rig.start():
        rank.run("job.train_state.consumed_train_samples = 64 + job.rank")
    rig.all("loop(2)")
    until(lambda: rig.report(0).train_state["consumed_train_samples"] == 64)
    rig.restart()
    assert (
        rig.all("(job.train_state.step, job.train_state.consumed_train_samples)") == [[2, 64]] * 2
    )


@pytest.mark.parametrize(
    "mistake",
    [
        "job.train_state.consumed_train_samples = None",
        "job.train_state.consumed_train_samples = float('nan')",
        "state.next_saves.append(lambda c: c.declare(c.directory / '..' / 'outside', 1, 0))",
        "state.next_saves.append(lambda c: c.declare(file_of(c), object(), 0))",
    ],
)
def test_a_bad_value_raises_and_never_hangs_the_job(rig, mistake):
    (rank,) = rig.start(workers=1)
    with pytest.raises(Raised):
        rank.run(f"{mistake}; loop(2)")
    assert rig.commits == []


def test_a_job_without_checkpoints_agrees_on_its_end_and_saves_nothing(rig):
    rig.start(path=None)
    rig.ranks[1].do("job.stop()")
    assert rig.all("(loop(9), state.saves)") == [[[0, 1], []]] * 2
    assert list(rig.path.iterdir()) == []


def test_a_forked_child_that_exits_leaves_its_parent_in_the_loop(rig):
    (rank,) = rig.start(workers=1)
    rank.run("""
import multiprocessing
def fork():
    child = multiprocessing.get_context("fork").Process(target=job.report, kwargs={"loss": 1})
    child.start()
    child.join()
    assert child.exitcode == 0
""")
    assert rank.do("loop(3, {1: fork})") == [0, 1, 2]
    assert rig.commits == [(3, "final")]
