"""Tests the `laststep` command over one job's whole life, with only the chart's roles."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.cli.user import User
from tests.e2e.harness.jobs import PlainJob
from tests.e2e.harness.pod_logs import serving_logs

MARKUP = "[red]<script>alert(1)</script>"
SHOWN = rf"\x1b]0;title\x07{MARKUP}"


@pytest.fixture
def job(cluster):
    command = ["python", "/shared/job/talkative.py", "/shared/job"]
    job = PlainJob(cluster, trainer={"command": command}, maxFailures=1)
    shutil.copy(Path(__file__).parent / "trainers" / "talkative.py", job.folder)
    with serving_logs(cluster):
        yield job.apply()


def test_a_namespace_user_controls_a_job_from_start_to_end_with_the_cli(cluster, job, tmp_path):
    editor, viewer = (
        User.with_role(cluster.control_plane, cluster.namespace, role) for role in ("edit", "view")
    )
    job.await_training(1)
    followed = tmp_path / "followed"
    follower = viewer.start(followed, "logs", "job", "-f")
    try:
        job.until(lambda: "rank 1 did step" in followed.read_text())
        first = save(job, editor, viewer)
        restart_and_read_logs(job, editor, viewer)
        hold_a_fire_drill(job, editor)
        roll_back(job, editor, first)
        fail(job, viewer)
        assert follower.wait(cluster.patience) == 0
    finally:
        follower.kill()
    # `logs -f` printed each line once, through five attempts and a new pod.
    for rank in job.ranks:
        printed = re.findall(rf"\[worker {rank}\] rank {rank} did step (\d+)", followed.read_text())
        assert list(map(int, printed)) == job.steps(rank)
    retry(job, editor, viewer)
    suspend_and_resume(job, editor)
    check_the_install(viewer)

    output = editor.run("stop", "job", "--reason", "enough\x1b[2J")
    assert output == rf"job: stopped at step {job.status['step']}: enough\x1b[2J" + "\n"
    assert "which is Succeeded" in editor.refused("save", "job")
    viewer.run("report", "job", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for words in f"step {first} (manual): committed", "notice of", "attempt 4: RankFailed":
        assert words in page
    assert ("<polyline" in page, "repeated work" in page, "<script" in page) == (True, True, False)


def save(job, editor, viewer):
    """Checks that an editor can request a save and a viewer cannot, and returns its step."""
    assert "cannot patch" in viewer.refused("save", "job")
    output = editor.run("save", "job")
    [saved] = job.checkpoints()
    assert output.startswith(f"job: committed step {saved['step']} in /shared/job/checkpoints/")
    row = viewer.run("list", "-c", "name,phase,checkpoint,metric:loss", "--no-headers").split()
    assert row[:3] == ["job", "Running", str(saved["step"])]
    assert 0 < float(row[3]) <= 1
    return saved["step"]


def restart_and_read_logs(job, editor, viewer):
    assert editor.run("restart", "job") == "job: attempt 2 is running\n"
    job.await_training(2)
    step = job.resumed_at(2)
    lines = viewer.run("logs", "job", "--attempt", 2, "--worker", 1).splitlines()
    assert lines[:3] == [
        "--- attempt 2 ---",
        f"[worker 1] rank 1 joined at {step} {SHOWN}",
        f"[worker 1] rank 1 did step {step + 1}",
    ]
    steps = re.findall(r"did step (\d+)", viewer.run("logs", "job", "--attempt", 1))
    assert sorted(map(int, steps)) == sorted(2 * list(range(1, step + 1)))
    assert len(viewer.run("logs", "job", "--tail", 1).splitlines()) == 3
    assert "no worker 2" in viewer.refused("logs", "job", "--worker", 2)


def hold_a_fire_drill(job, editor):
    """Checks that `laststep preempt` replaces one pod, changes no node and loses no step."""

    def nodes():
        bodies = job.cluster.list("nodes")
        return [(node["spec"], node["metadata"].get("annotations")) for node in bodies]

    kept, taken, before = job.pod_name(0), job.pod_name(1), nodes()
    assert "no worker 5" in editor.refused("preempt", "job", "--worker", 5)
    output = editor.run("preempt", "job", "--worker", 1, "--notice", "2m")
    assert re.fullmatch(r"job: lost no step at step \d+ \(Preempted\), and attempt 3 .*\n", output)
    job.await_training(3)
    assert (job.pod_name(0), job.counts, nodes()) == (kept, (3, 1, 0), before)
    assert job.pod_name(1) != taken
    assert job.events("FireDrill") == [
        ("FireDrill", f"A fire drill takes {taken} away, with a notice of 2 min")
    ]
    job.assert_no_step_lost()


def roll_back(job, editor, step):
    assert "its newest is of step" in editor.refused("rollback", "job", 10**6)
    assert re.search(f"no checkpoint of step 0 .*, {step}", editor.refused("rollback", "job", 0))
    # A refused rollback that stayed in the spec would stop the deletion of old checkpoints.
    assert "rollback" not in job.cluster.get("trainingjob", "job")["spec"]["checkpoint"]
    assert editor.run("rollback", "job", step) == f"job: rolled back to step {step}\n"
    job.await_training(4)
    assert job.resumed_at(4) == step


def fail(job, viewer):
    """Makes rank 1 raise until the job fails, and checks what `laststep describe` says."""
    node = job.node(1)
    job.order("raise", 1)
    saved = job.await_phase("Failed")["lastCheckpoint"]["step"]
    output = viewer.run("describe", "job")
    print(output)
    assert f"Failed first: rank 1 (worker 1 on {node}) exited with code 1 (attempt 4," in output
    assert re.search(r"Time: .*\d% training", output)
    assert "| ArithmeticError: rank 1 diverged" in output
    assert re.search(rf"Saved: +step {saved} \(manual\)", output)
    assert f"`laststep retry job` runs it again from step {saved}." in output
    assert (f"{MARKUP} 7" in output, "\x1b" in output) == (True, False)
    assert json.loads(viewer.run("describe", "job", "-o", "json"))["firstFailure"]["rank"] == 1


def retry(job, editor, viewer):
    job.withdraw("raise", 1)
    assert "laststep retry job" in editor.refused("resume", "job")
    assert editor.run("retry", "job") == "job: attempt 6 is running\n"
    job.await_training(6)
    job.until(lambda: len(job.pods()) == 2)
    output = viewer.run("logs", "job", "--attempt", 4)
    assert "the pod is gone" in output
    assert "[worker 1] ArithmeticError: rank 1 diverged" in output


def suspend_and_resume(job, editor):
    output = editor.run("suspend", "job")
    step = job.steps()[-1]
    assert output == f"job: suspended; it will resume from step {step}\n"
    assert editor.run("resume", "job") == "job: attempt 7 is running\n"
    job.await_training(7)
    assert job.resumed_at(7) == step


def check_the_install(viewer):
    output = viewer.run("doctor")
    print(output)
    for line in (
        "warning +rights .* not save, stop or change them",
        "ok +operator +it last wrote a job's status",
        "unknown +operator +whether a replica acts: you may not list Leases",
        "ok +store +the operator reached it",
        "unknown +notices +which nodes have one now: you may not list Nodes",
        "ok +notices +have reached jobs here: pod deletion",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), line
