"""`laststep run`, as a user starts it."""

import contextlib
import os
import pty
import re
import signal
import subprocess

import psutil
import pytest
from typer.testing import CliRunner

from laststep_cli.main import app
from tests.cli.project import PATIENCE, summary, weights_after
from tests.operator.api.jobs import ABSENT, TRAINER
from tests.support.wait import until

ONE = {"spec.workers": 1}


def exports(said):
    return [int(value) for value in re.findall(r"rank \d exports (\d+)", said)]


def test_a_preemption_loses_no_step_and_its_events_are_printed(project):
    project.write(10, changes={"spec.ranksPerWorker": 2})
    done = project.laststep("run", "job.yaml", "--dir", "a folder/é", "--preempt-at", "4:1")
    assert (done.returncode, done.stderr) == (0, "")
    assert exports(done.stdout) == [weights_after(10)] * 4
    story = "Notice.*worker 1.*save at step 5.*Committed step 5.*resumes from step 5.*no step lost"
    assert re.search(story, done.stdout, re.DOTALL)
    assert re.search(r"Time: .*starting [\d.]+ s, .*save stall [\d.]+ s", done.stdout)
    assert project.saved(project.folder / "a folder/é") == [(10, "final"), (5, "preemption")]


def test_a_kill_resumes_from_the_last_commit_and_is_no_failure(project):
    project.write(10, changes={"spec.checkpoint.everySteps": 3, "spec.maxFailures": 0})
    result, said = project.run("--kill-at", "7")
    assert result == summary(attempts=2, preemptions=1)
    assert "rank 1 begins at 6" in said
    assert "The loss at step 7 cost 1 step: attempt 2 resumed the periodic save of step 6" in said
    assert "1 step lost" in said
    assert exports(said) == [weights_after(10)] * 2


@pytest.mark.slow
def test_a_handover_starts_the_replacement_first_and_switches_before_the_end(project):
    project.write(12)
    result, said = project.run("--handover-at", "4:1")
    assert result == summary(step=12, attempts=2, preemptions=1)
    story = (
        "Notice of 30 s: --handover-at for worker 1.*training on.*"
        r"Starting a replacement for worker 1.*Switching to the replacement at step (\d+).*"
        r"Attempt 1 ended at step \1, with no step lost.*Attempt 2 resumes from step \1"
    )
    assert re.search(story, said, re.DOTALL)
    assert exports(said) == [weights_after(12)] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "verdict"), [(1, "was lost"), (2, "is frozen")])
def test_a_frozen_worker_is_replaced_and_is_no_failure(project, workers, verdict):
    changes = {"spec.workers": workers, "spec.checkpoint.everySteps": 5, "spec.maxFailures": 0}
    project.write(10, changes=changes)
    result, said = project.run("--freeze-at", "6")
    assert result == summary(attempts=2, preemptions=1)
    story = "Freezing worker 0.*replacement for worker 0.*resumed the periodic save of step 5"
    assert re.search(story, said, re.DOTALL)
    assert f"worker 0 on local-1 {verdict}" in said
    assert exports(said) == [weights_after(10)] * workers


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_frozen_worker_does_not_outlive_the_command(project, number, code):
    project.write(10, "1:globals().update(child=__import__('subprocess').Popen(['sleep', '600']))")
    process = project.start("--freeze-at", "4")
    # They are the launcher, the rank and its child.
    until(lambda: [p.status() for p in project.processes()].count(psutil.STATUS_STOPPED) == 3)
    os.killpg(process.pid, number)
    assert process.wait(PATIENCE) == code
    until(lambda: not project.processes())


@pytest.mark.slow
@pytest.mark.parametrize(("in_spec", "flags"), [(1, []), (3, ["--spares", "1"])])
def test_a_spare_takes_each_lost_place_and_is_replaced(project, in_spec, flags):
    project.write(12, changes={"spec.spares": in_spec, "spec.maxFailures": 0})
    result, said = project.run("--handover-at", "2:1", "--kill-at", "7:1", *flags)
    assert result == summary(step=12, attempts=3, preemptions=2)
    assert re.findall(r"The spare \S+ is now worker 1 on (\S+)", said) == ["local-3", "local-4"]
    assert "1 spare ready" in said
    assert "Starting a replacement" not in said
    assert exports(said) == [weights_after(12)] * 2


def test_several_preemptions_happen_in_the_order_of_their_steps(project):
    project.write(10, changes={"spec.maxFailures": 0})
    drills = "--preempt-at 8 --kill-at 5:1 --preempt-at 2:0 --preempt-at 2:1 --kill-at 99"
    result, said = project.run(*drills.split())
    assert result == summary(attempts=4, preemptions=3)
    assert re.findall(r"rank 0 begins at (\d+)", said) == ["0", "3", "3", "9"]
    assert "--kill-at 99 had no effect" in said
    assert exports(said) == [weights_after(10)] * 2


def test_a_preemption_waits_for_a_worker_that_an_elastic_job_runs_without(project):
    project.write(10, changes={"spec.minWorkers": 1, "spec.resizeDelay": "0s"})
    result, said = project.run("--preempt-at", "2:1", "--preempt-at", "4:1")
    assert (result["phase"], result["step"], result["failures"]) == ("Succeeded", 10, 0)
    # Even its first attempt may begin, and end, without that worker.
    assert result["preemptions"] + said.count("had no effect") == 2
    assert set(exports(said)) == {weights_after(10)}


def start_training(project):
    project.write(2000)
    (project.folder / "slowly").touch()
    process = project.start()
    until(lambda: project.said.count("begins at 0") == 2)
    return process


def test_ctrl_c_saves_and_the_same_command_resumes(project):
    process = start_training(project)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    ((step, reason),) = project.saved()
    assert (reason, exports(project.said), project.processes()) == ("suspend", [], [])
    (project.folder / "slowly").unlink()
    result, said = project.run()
    assert result == summary(step=2000)
    assert f"rank 0 begins at {step}\n" in said
    assert exports(said) == [weights_after(2000)] * 2


def test_ctrl_c_waits_for_a_save_that_fails_at_first(project):
    process = start_training(project)
    (project.folder / "saves-fail").touch()
    os.killpg(process.pid, signal.SIGINT)
    until(lambda: "the disk is full. To give up all steps, press Ctrl-C again" in project.said)
    (project.folder / "saves-fail").unlink()
    assert process.wait(PATIENCE) == 130
    assert [reason for _, reason in project.saved()] == ["suspend"]
    assert "no step lost" in project.said


def test_a_second_ctrl_c_does_not_wait_for_the_save(project):
    process = start_training(project)
    (project.folder / "saves-hang").touch()
    os.killpg(process.pid, signal.SIGINT)
    until(lambda: "saving for ever" in project.said)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(PATIENCE) == 130
    assert (project.saved(), project.processes()) == ([], [])


def test_a_second_run_on_a_folder_is_refused_and_kill_9_leaves_no_process(project):
    process = start_training(project)
    second = project.laststep("run", "job.yaml")
    assert second.returncode == 1
    assert f"another `laststep run` is using {project.checkpoints}" in second.stderr
    assert len(project.processes()) == 5
    process.kill()
    until(lambda: not project.processes())


def test_a_killed_rank_is_one_failure(project):
    project.write(10, "5:once('killed') and __import__('signal').raise_signal(9)")
    result, said = project.run()
    assert result == summary(attempts=2, failures=1)
    assert re.search("rank 0 .* was killed by SIGKILL", said)


def test_an_exception_fails_the_job_past_max_failures_and_saves_no_torn_step(project):
    project.write(10, "5:1 / 0", changes={**ONE, "spec.maxFailures": 1})
    result, said = project.run()
    assert (result["phase"], result["attempts"], result["failures"]) == ("Failed", 2, 2)
    assert "ZeroDivisionError" in said
    assert (project.saved(), exports(said)) == ([], [])


def test_a_stop_ends_the_run_for_good(project):
    project.write(10, "3:job.stop('converged')", changes=ONE)
    for _ in range(2):
        result, said = project.run()
        assert (result, exports(said)) == (summary(step=5), [weights_after(5)])
        assert "stopped at step 5: converged" in said
    assert project.saved() == [(5, "stop")]


def test_a_larger_total_continues_the_run(project):
    for total in (4, 7):
        project.write(total, changes=ONE)
        result, said = project.run()
        assert (result, exports(said)) == (summary(step=total), [weights_after(total)])
    assert "begins at 4" in said


def test_without_a_checkpoint_section_the_job_restarts_whole(project):
    project.write(10, changes={**ONE, "spec.checkpoint": ABSENT})
    result, said = project.run("--preempt-at", "4")
    assert result == summary(attempts=2, preemptions=1)
    assert said.count("begins at 0") == 2
    assert [path.name for path in project.folder.iterdir()] == ["job.yaml"]


def test_env_and_variables_are_as_in_a_pod_and_a_script_need_not_join(project):
    words = ["$(BOTH)", "$$(SIZE)", "$(UNSET)", "$(WORLD_SIZE)", "; echo *"]
    trainer = {
        "command": ["sh", "-c", 'printf "<%s>" "$BOTH" "$@"; echo', "sh"],
        "args": words,
        "env": [{"name": "SIZE", "value": "3"}, {"name": "BOTH", "value": "$(SIZE) x"}],
    }
    project.write(changes=ONE | {f"{TRAINER}.{name}": value for name, value in trainer.items()})
    result, said = project.run()
    assert result == summary(step=0)
    assert "<3 x><3 x><$(SIZE)><$(UNSET)><1><; echo *>" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preempt-at", "soon"], "--preempt-at takes STEP or STEP:WORKER"),
        (["--kill-at=-1"], "--kill-at takes STEP or STEP:WORKER"),
        (["--kill-at", "5:2"], "numbered 0 to 1"),
        (["--freeze-at", "5:2"], "--freeze-at 5:2: the job's workers are numbered 0 to 1"),
        (["--handover-at", "0"], "there is no handover before the first step"),
        (["--handover-at", "5", "--kill-at", "5:1"], "--kill-at 5:1 cannot happen at the same"),
        (["--freeze-at", "5", "--preempt-at", "5"], "a frozen worker does nothing more"),
        (["--spares", "-1"], "Invalid value for '--spares'"),
        (["--spares", "200"], "spec.spares: must be at most 128"),
        (["--spares", "63"], "room for 65 ranks, and a local run takes at most 64"),
        (["--dir", "job.yaml"], "cannot keep checkpoints in"),
        (["-o", "xml"], "'xml' is not one of"),
    ],
)
def test_bad_flags_are_refused_before_anything_starts(project, monkeypatch, flags, message):
    project.write(10)
    monkeypatch.chdir(project.folder)
    done = CliRunner().invoke(app, ["run", "job.yaml", *flags])
    assert (done.exit_code != 0, done.stdout) == (True, "")
    assert message in done.stderr
    assert not project.checkpoints.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"spec.checkpoint": ABSENT}, "a job with no spec.checkpoint has no handover"),
        ({"spec.handoverTimeout": "0s"}, "spec.handoverTimeout turns handovers off"),
    ],
)
def test_a_handover_is_refused_for_a_job_that_has_none(project, changes, message):
    project.write(10, changes=changes)
    done = CliRunner().invoke(app, ["run", str(project.folder / "job.yaml"), "--handover-at", "5"])
    assert (done.exit_code, done.stdout) == (1, "")
    assert f"--handover-at 5:0: {message}. Use --preempt-at instead" in done.stderr


def test_a_terminal_gets_a_progress_bar(project):
    project.write(77, "3:[time.sleep(0.05) for _ in iter(Path('seen').exists, True)]", changes=ONE)
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        ["laststep", "run", "job.yaml"],
        cwd=project.folder,
        env=environment,
        stdout=theirs,
        stderr=theirs,
    ) as process:
        os.close(theirs)
        screen = b""
        try:
            with contextlib.suppress(OSError):  # how a terminal says that all have left it
                while data := os.read(ours, 1 << 16):
                    screen += data
                    if re.search(rb" 3/77.*loss 0\.25", screen):
                        (project.folder / "seen").touch()
            assert process.wait(PATIENCE) == 0
        finally:
            os.close(ours)
            process.kill()
    assert b"Succeeded at step 77" in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l"), "the cursor is shown again"
