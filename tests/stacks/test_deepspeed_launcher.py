"""The `deepspeed` command starts each pod's ranks for one attempt, with no ssh and no hostfile."""

import json

import pytest

from tests.frameworks.examples import Run, run_example
from tests.frameworks.notices import await_files, terminate_worker
from tests.frameworks.test_torchrun import has_exited
from tests.stacks.environments import stack_variables
from tests.support.wait import until

GLOO = """
import json, os, sys
import torch, torch.distributed as dist
import laststep, laststep.torch

dist.init_process_group("gloo")
total = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
total.weight.zero_()
job = laststep.join(laststep.torch.State(total=total))
for step in job.steps(8):
    share = torch.tensor(float(step * dist.get_rank()))
    dist.all_reduce(share)
    total.weight += share
names = "RANK", "CROSS_RANK", "LOCAL_SIZE", "FROM_FILE"
print("ended:", json.dumps([*map(os.getenv, names), *sys.argv[1:], total.weight.item()]))
"""
# In the first attempt, rank 0 leaves at the signal, and rank 1 only once it is told to.
SLOW_TO_SAVE = """
import os, pathlib, signal, sys, time

folder, rank = pathlib.Path(sys.argv[-1]), os.environ["RANK"]
if not (folder / "saved").exists():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    (folder / f"pid-{rank}").write_text(str(os.getpid()))
    (folder / f"ready-{rank}").touch()
    signal.sigwait([signal.SIGTERM])
    (folder / f"signalled-{rank}").touch()
    if rank == "0":
        sys.exit(3)
    while not (folder / "save").exists():
        time.sleep(0.05)
    (folder / "saved").touch()
"""
ONE_WORKER = {"workers": 1, "ranksPerWorker": 2, "maxFailures": 0}
SHELL = ["--no_python", "--no_local_rank", "bash", "-c"]


def variables(**more):
    return stack_variables("deepspeed") | {"DS_ACCELERATOR": "cpu", **more}


def test_two_pods_form_one_group_and_resume(tmp_path):
    (script := tmp_path / "train.py").write_text(GLOO)
    (hosts := tmp_path / "hostfile").write_text("gone-0.invalid slots=8\ngone-1.invalid slots=8\n")
    (exports := tmp_path / "exports").write_text("FROM_FILE=yes\nMASTER_PORT=1\n")
    command = ["deepspeed", f"--hostfile={hosts}", "--num_nodes=2", "--master_port=1", script]

    run = run_example(
        "torchrun",
        tmp_path,
        command=command,
        spec={"workers": 2, "ranksPerWorker": 2},
        env=variables(DS_ENV_FILE=exports),
        preempt_at=["3:1"],
    )

    assert run.counts == (2, 1, 0)
    total = sum(range(8)) * sum(range(4))
    assert sorted(map(json.loads, run.printed("^ended: (.*)$"))) == [
        [str(rank), str(rank // 2), "2", "yes", f"--local_rank={rank % 2}", total]
        for rank in range(4)
    ]
    assert "Traceback" not in run.output


def test_a_rank_outlives_its_peer_after_a_notice(tmp_path):
    (script := tmp_path / "train.py").write_text(SLOW_TO_SAVE)
    command = ["deepspeed", script, tmp_path]

    with Run("torchrun", tmp_path, command=command, spec=ONE_WORKER, env=variables()) as run:
        await_files(run, tmp_path, "ready-*", 2)
        terminate_worker(run, 0)
        await_files(run, tmp_path, "signalled-*", 2)
        until(lambda: has_exited(tmp_path / "pid-0"))
        (tmp_path / "save").touch()
        run.wait()

    assert (run.counts, (tmp_path / "saved").exists()) == ((2, 1, 0), True)


@pytest.mark.parametrize(
    ("launcher", "ending", "how"),
    [
        ("deepspeed", "kill -9 $BASHPID", "was killed by SIGKILL"),
        ("python -m deepspeed.launcher.runner", "exit 42", "exited with code 42"),
        ("python -m deepspeed.launcher.launch", "exit 42", "exited with code 42"),
        ("deepspeed --num_gpus=8", "", "GPUs per node is 8, but spec.ranksPerWorker is 2"),
    ],
)
def test_the_job_fails_with_the_cause(tmp_path, launcher, ending, how):
    rank = f"trap '' TERM; if [ $RANK = 1 ]; then {ending}; fi; exec sleep 600"
    command = [*launcher.split(), *SHELL, rank]

    run = run_example(
        "torchrun", tmp_path, command=command, spec=ONE_WORKER, env=variables(), phase="Failed"
    )

    assert how in run.output
