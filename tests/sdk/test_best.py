"""`job.best` is the same checkpoint in a job and outside one, or the script is told why not."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import laststep
from laststep._runtime import scratch
from laststep._saving import best
from laststep_store.schema.records import Best
from tests.sidecar.rig import LIBRARY, Raised


class Weights:
    def __init__(self):
        self.value, self.calls = 0, []

    def prepare(self):
        self.calls.append("prepare")

    def save(self, checkpoint):
        self.calls.append(checkpoint.step)
        (checkpoint.directory / "weights").write_text(str(self.value))

    def load(self, checkpoint):
        self.value = int((checkpoint.directory / "weights").read_text())


@pytest.fixture(autouse=True)
def temporary(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv(scratch.VARIABLE, str(folder))
    return folder


def train(metrics, only_if_best=True, state=None, **options):
    state = state or Weights()
    job = laststep.join(state, **options)
    for step in job.steps(len(metrics)):
        state.value += 1
        job.save(metrics[step], only_if_best)
    return job, state


@pytest.mark.parametrize("only_if_best", [True, False])
def test_outside_a_job_only_improvements_are_written_and_the_best_is_kept(only_if_best, temporary):
    losses = [float("nan"), 5, 1, 1, 3]
    job, state = train([{"val_loss": loss} for loss in losses] + [{}], only_if_best)
    state.load(job.best)
    assert (state.value, job.best.step, job.best.metrics) == (3, 3, {"val_loss": 1})
    assert state.calls == ["prepare", 2, 3]
    assert list(temporary.glob("*/step-*")) == [job.best.directory]


@pytest.mark.parametrize(("mode", "step"), [("min", 2), ("max", 3)])
def test_outside_a_job_the_script_can_name_the_metric_and_the_mode(mode, step):
    job, _ = train([{"score": n, "loss": -n} for n in (2, 1, 3, 2)], best=("score", mode))
    assert job.best.step == step


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        (["val/loss", "epoch"], "min"),
        (["Eval_PPL"], "min"),
        (["error_rate"], "min"),
        (["val_acc_top1"], "max"),
        (["f1"], "max"),
        (["score"], None),
        (["neg_loss"], None),
        (["accuracy_drop"], None),
        (["reward_loss"], None),
        (["train_loss", "val_loss"], None),
    ],
)
def test_a_mode_is_inferred_only_from_one_unambiguous_name(names, mode):
    assert best.infer(names) == (mode and best.Criterion(names[0], mode))


def test_outside_a_job_an_ambiguous_metric_is_refused_at_the_first_call():
    state = Weights()
    with pytest.raises(laststep.UsageError, match=r"\(score\).*join\(state, best="):
        train([{"score": 1}, {"score": 2}], state=state)
    assert state.value == 1


def test_after_plain_saves_an_ambiguous_metric_is_refused_only_at_job_best():
    job, state = train([{"loss": 1}, {"loss": 2, "score": 2}], only_if_best=False)
    assert (job.done, state.value) == (True, 2)
    with pytest.raises(laststep.UsageError, match=r"\(loss, score\)"):
        job.best  # noqa: B018


def test_outside_a_job_a_named_metric_that_is_never_given_is_refused():
    with pytest.raises(laststep.UsageError, match=r"by 'val_loss', but .* given loss"):
        train([{"loss": 1}], best=("val_loss", "min"))


def test_outside_a_job_a_best_checkpoint_that_cannot_be_written_raises(temporary):
    state = Weights()
    state.save = lambda checkpoint: Path("/dev/full").write_text("0")
    with pytest.raises(laststep.SaveFailed, match=f"No space left.*{scratch.VARIABLE}"):
        train([{"loss": 1}], state=state)
    assert list(temporary.glob("*/step-*")) == []


def test_two_calls_in_one_iteration_keep_the_metrics_of_both():
    job = laststep.join(Weights())
    for _ in job.steps(1):
        job.save({"loss": 1}, only_if_best=True)
        job.save()
    assert job.best.metrics == {"loss": 1}


def test_the_folder_is_deleted_at_exit_or_by_the_next_run_after_a_kill(temporary):
    def run(ending):
        script = (
            "import laststep, os, types\n"
            "job = laststep.join(types.SimpleNamespace(save=id, load=id))\n"
            f"job.save({{'loss': 1}})\n{ending}"
        )
        environment = {**os.environ, "PYTHONPATH": str(LIBRARY)}
        return subprocess.run([sys.executable, "-S", "-c", script], env=environment).returncode

    job, _ = train([{"loss": 1}])
    assert run("os.kill(os.getpid(), 9)") == -signal.SIGKILL
    assert len(list(temporary.iterdir())) == 2
    assert run("") == 0
    assert list(temporary.iterdir()) == [job.best.directory.parent]


@pytest.mark.parametrize("policy", [{}, {"every_steps": 3}], ids=["alone", "with another reason"])
def test_a_job_without_checkpoint_best_saves_and_then_refuses_only_if_best(rig, policy):
    rig.start(**policy)
    remedy = "Set spec.checkpoint.best: {metric: val_loss, mode: min}"
    saving = rig.begin("loop(9, {2: lambda: job.save({'val_loss': 1}, only_if_best=True)})")
    assert remedy in str(saving[0].exception(30))
    assert "UsageError" in str(saving[1].exception(30))
    assert rig.restart(best=Best("val_loss", "min")) == [3, 3]
    assert rig.all("job.best.step") == [3, 3]


@pytest.mark.parametrize(
    ("policy", "lacks"), [({}, "no spec.checkpoint.best,"), ({"path": None}, "no spec.checkpoint,")]
)
def test_a_job_that_keeps_no_best_refuses_to_be_asked_for_it(rig, policy, lacks):
    (rank,) = rig.start(workers=1, **policy)
    with pytest.raises(Raised, match=f"UsageError.*{lacks}"):
        rank.do("job.best")


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (None, "Set spec.checkpoint.best: {metric: score, mode: max}"),
        (Best("score", "min"), "mode: max}, and spec.checkpoint.best by {metric: score, mode: min"),
    ],
)
def test_a_job_that_disagrees_with_the_script_is_refused_at_join(rig, policy, message):
    (rank,) = rig.launch(workers=1, best=policy)
    with pytest.raises(Raised, match=f"UsageError.*{message}"):
        rank.do("join(best=('score', 'max'))")


def test_a_job_whose_metric_the_script_never_gives_saves_and_then_refuses(rig):
    (rank,) = rig.launch(workers=1, best=Best("val_loss", "min"))
    rank.do("join(best=('val_loss', 'min'))")
    with pytest.raises(Raised, match=r"UsageError.*by 'val_loss', but .* given loss"):
        rank.do("(train(2), job.save({'loss': 1}, only_if_best=True))")
    assert rig.commits == [(2, "manual")]
