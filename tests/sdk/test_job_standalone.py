"""Outside a TrainingJob the same script simply trains, and misuse is refused as in a job."""

import fractions

import pytest

import laststep


class Untouchable:
    def save(self, checkpoint):
        pytest.fail("saved")

    def load(self, checkpoint):
        pytest.fail("loaded")


@pytest.fixture
def job():
    return laststep.join(Untouchable())


def test_without_metrics_the_script_trains_and_neither_loads_nor_saves(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (job.rank, job.world_size, job.step, job.checkpoint) == (0, 1, 0, None)
    seen = []
    for step in job.steps(3):
        seen.append((step, job.step, job.done))
        job.report(loss=1 / (step + 1))
        with job.section("eval"):
            job.save()
    assert seen == [(0, 0, False), (1, 1, False), (2, 2, False)]
    assert (job.step, job.done, job.best, job.train_state.step) == (3, True, None, 3)
    assert list(tmp_path.iterdir()) == []


def test_rank_and_world_size_are_torchruns(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    job = laststep.join(Untouchable())
    assert (job.rank, job.world_size) == (3, 8)


@pytest.mark.parametrize(
    ("first", "total", "steps"), [(5, 8, [5, 6, 7]), (5, 5, []), (5, 2, []), (0, 0, [])]
)
def test_step_adopts_a_run_begun_elsewhere(first, total, steps):
    job = laststep.join(Untouchable(), step=first)
    loop = job.steps(total)
    assert len(loop) == len(steps)
    assert (list(loop), job.done) == (steps, True)


def test_a_stop_leaves_two_steps_on(job):
    for step in job.steps():
        if step >= 4:
            job.stop("converged")
    assert (job.step, job.done) == (6, True)


def test_advance_says_false_at_a_stop_and_counts_no_further(job):
    assert job.advance()
    job.stop("enough")
    assert [job.advance() for _ in range(3)] == [True, False, False]
    assert job.step == 3


def test_finish_ends_the_loop_from_within(job):
    assert [step for step in job.steps(9) if step < 2 or job.finish()] == [0, 1]
    assert (job.step, job.done) == (2, True)


def test_a_second_loop_raises(job):
    loop = job.steps(1)
    list(loop)
    for again in (lambda: job.steps(5), lambda: list(loop)):
        with pytest.raises(laststep.UsageError, match="one loop"):
            again()


def test_advance_inside_steps_raises(job):
    with pytest.raises(laststep.UsageError, match=r"remove job\.advance"):
        for _ in job.steps(5):
            job.advance()


def test_an_interruption_is_a_system_exit_that_does_not_look_like_success():
    assert issubclass(laststep.Interrupted, SystemExit)
    assert laststep.Interrupted().code not in (0, None)


def enter_sections(job, names):
    for name in names:
        with job.section(name):
            pass


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda job: laststep.join({"model": 1}), laststep.UsageError, "save.*load.*not dict"),
        (lambda job: laststep.join(Untouchable(), step=-1), ValueError, "step must not be neg"),
        (lambda job: laststep.join(Untouchable(), best="loss"), ValueError, "metric and .min. or"),
        (lambda job: laststep.join(Untouchable(), best=("", "min")), ValueError, "1 to 63"),
        (lambda job: job.steps(-1), ValueError, "total must not be negative"),
        (lambda job: job.steps(2.5), TypeError, "float"),
        (lambda job: job.report(loss="low"), TypeError, "'loss' must be a single number"),
        (lambda job: job.report(loss=[1, 2]), TypeError, "'loss' must be a single number"),
        (lambda job: job.report(**{"a\nb": 1}), ValueError, "printable"),
        (lambda job: job.report(**{f"m{n}": n for n in range(33)}), ValueError, "at most 32"),
        (lambda job: job.save({"loss": None}), TypeError, "'loss' must be a single number"),
        (lambda job: job.save({f"m{n}": n for n in range(33)}), ValueError, "at most 32"),
        (lambda job: enter_sections(job, ["x" * 64]), ValueError, "1 to 63"),
        (lambda job: enter_sections(job, map(str, range(33))), ValueError, "at most 32"),
    ],
)
def test_misuse_names_its_cause(job, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse(job)


def test_train_state_round_trips_as_plain_numbers():
    state = laststep.TrainState(consumed_train_samples=fractions.Fraction(64), do_valid=1)
    saved = state.state_dict()
    assert {type(value) for value in saved.values()} == {int, float, bool}
    restored = laststep.TrainState(skipped_train_samples=9)
    restored.load_state_dict(saved | {"of_a_later_release": 1})
    assert restored == laststep.TrainState(consumed_train_samples=64, do_valid=True)
