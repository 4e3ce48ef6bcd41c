"""`launch: PerWorker`, with the real torchrun and Accelerate."""

import shlex
from pathlib import Path

import psutil
import pytest

from tests.frameworks.examples import ONE_POD, Run, run_example
from tests.frameworks.notices import await_files, terminate_worker
from tests.frameworks.outcomes import SAVED_AT, TWICE, outcome, resumed_at
from tests.support.wait import until

SIGNALLED = Path(__file__).parent / "scripts" / "signalled.py"
ONE_WORKER = {"workers": 1, "maxFailures": 0}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    """With no launcher in between, and forked, where torchrun's ranks start cold."""
    command = ["python", "examples/torchrun/train.py"]
    spec = ONE_POD | {"preload": ["torch", "torch._dynamo"]}
    return run_example("torchrun", tmp_path_factory.mktemp("calm"), command=command, spec=spec)


@pytest.mark.slow
def test_elastic_torchrun_resumes_exactly(calm, tmp_path):
    run = run_example("torchrun", tmp_path, preempt_at=TWICE)

    assert (run.counts, resumed_at(run)) == ((3, 2, 0), SAVED_AT)
    assert outcome(run) == outcome(calm)
    assert outcome(run)[0] == 30
    assert "Traceback" not in run.output


@pytest.mark.slow
def test_accelerate_and_then_bash_continue_one_run_exactly(calm, tmp_path):
    first = run_example("torchrun/accelerate.yaml", tmp_path, args=["--steps=20"], preempt_at=[11])
    adopt = {"checkpoint": {"adopt": True}}
    then = run_example("torchrun/bash.yaml", tmp_path, spec=adopt, env={"TMPDIR": tmp_path})

    assert (first.counts, resumed_at(first), resumed_at(then)) == ((2, 1, 0), [12], [20])
    assert outcome(then) == outcome(calm)
    assert outcome(then)[1] in (tmp_path / "worker-0.log").read_text()


def test_the_first_workers_store_lasts_until_the_others_have_left_the_exit_barrier(tmp_path):
    command = ["python", "-m", "tests.frameworks.scripts.slow_agent", tmp_path]

    run = run_example("torchrun", tmp_path, command=command, spec={"launch": "PerWorker"})

    assert run.printed("left after the other: (.*)") == ["True", "True"]
    assert "Traceback" not in run.output


def test_ranks_that_never_join_get_the_signal_and_all_the_time_to_save(tmp_path):
    # Each worker's own rendezvous, restarts, no time to shut down, and a `tee` to break.
    script = tmp_path / "train.sh"
    script.write_text(
        "export MASTER_PORT=1\n"
        "torchrun --standalone --max-restarts 3 --shutdown-timeout 0 "
        f"{shlex.join([str(SIGNALLED), str(tmp_path)])} 2>&1 | tee /dev/null\n"
    )
    spec = {"launch": "PerWorker", "noticeSignal": "SIGUSR1", "maxFailures": 0}

    with Run("torchrun", tmp_path, command=["bash", script], spec=spec) as run:
        await_files(run, tmp_path, "ready-*", 4)
        terminate_worker(run, 1)
        await_files(run, tmp_path, "signalled-*", 4)
        for rank in 0, 2:
            until(lambda rank=rank: has_exited(tmp_path / f"signalled-{rank}"))
        (tmp_path / "save").touch()
        run.wait()

    assert sorted(run.printed(r"rank (\d) saved; its helper is alive")) == ["1", "3"]
    assert sorted(run.printed(r"rank (\d) of 4 is back")) == ["0", "1", "2", "3"]
    assert run.counts == (2, 1, 0)


def has_exited(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text() or 1)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        pytest.param(["accelerate", "launch", "--cpu"], 1, id="accelerate-with-one-process"),
        pytest.param(["env", "PYTHONPATH=", "torchrun"], 2, id="torchrun-without-our-path"),
        pytest.param(["bash", "-c", 'python "$@" | tee /dev/null', "-"], 1, id="pipeline"),
    ],
)
def test_the_signal_finds_the_ranks_behind_other_launchers(tmp_path, launcher, ranks):
    spec = ONE_WORKER | {"launch": "PerWorker", "noticeSignal": "SIGUSR1", "ranksPerWorker": ranks}
    (tmp_path / "save").touch()

    with Run("torchrun", tmp_path, command=[*launcher, SIGNALLED, tmp_path], spec=spec) as run:
        await_files(run, tmp_path, "ready-*", ranks)
        terminate_worker(run, 0)
        run.wait()

    assert len(list(tmp_path.glob("signalled-*"))) == ranks
    assert ranks > 1 or "rank 0 saved; its helper is alive" in run.output
    assert run.counts == (2, 1, 0)


@pytest.mark.parametrize(
    ("ending", "how"),
    [("exit 42", "exited with code 42"), ("sh -c 'kill -9 $PPID'", "was killed by SIGKILL")],
)
def test_a_failed_rank_ends_the_attempt_with_its_own_code(tmp_path, ending, how):
    rank = f"trap '' TERM; if [ $RANK = 1 ]; then echo >> $0; {ending}; fi; exec sleep 600"
    command = ["torchrun", "--max-restarts=3", "--no-python", "sh", "-c", rank]

    run = run_example(
        "torchrun", tmp_path, command=[*command, tmp_path / "log"], spec=ONE_WORKER, phase="Failed"
    )

    assert how in run.output
    assert (tmp_path / "log").read_text() == "\n"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--nproc_per_node=1", "processes per node is 1, but spec.ranksPerWorker is 2"),
        ("--nnodes=2:4", "count of nodes is 2 to 4, but spec.workers is 1"),
    ],
)
def test_a_command_of_another_size_than_the_job_is_refused(tmp_path, flag, message):
    command = ["torchrun", flag, "--no-python", "true"]

    run = run_example("torchrun", tmp_path, command=command, spec=ONE_WORKER, phase="Failed")

    assert message in run.output


def test_the_images_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'the image'\n")
    command = ["python", "-c", "import sitecustomize; print('from', sitecustomize.WHOSE)"]
    spec = ONE_WORKER | {"launch": "PerWorker"}

    run = run_example(
        "torchrun", tmp_path, command=command, spec=spec, env={"PYTHONPATH": tmp_path}
    )

    assert run.printed("^from (.*)$") == ["the image"]
