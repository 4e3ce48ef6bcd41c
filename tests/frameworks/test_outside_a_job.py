"""Whole scripts, under their own launchers, end as they do in a job."""

import os
import re
import socket
import subprocess
import sys

import pytest

from laststep._runtime import scratch
from tests.frameworks.examples import PATIENCE_SECONDS, ROOT, run_example

pytestmark = pytest.mark.slow

TWO_RANKS = {"workers": 1, "ranksPerWorker": 2}
LOOP = """
job = laststep.join(state)
for step in job.steps(9):
    update(step)
    job.save({"loss": abs(step - 2)} if job.rank == 0 else {}, only_if_best=True)
    if job.rank == 1 and step == 4:
        job.stop()
state.load(job.best)
os.write(1, f"rank {job.rank} of {job.world_size}: step {job.step}, weight {weight()}\\n".encode())
"""
ENDINGS = [f"rank {rank} of 2: step 6, weight 2.0" for rank in (0, 1)]


def start(folder, *arguments, **variables):
    (folder / "temporary").mkdir(exist_ok=True)
    variables |= {scratch.VARIABLE: str(folder / "temporary"), "GLOO_SOCKET_IFNAME": "lo"}
    command, environment = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(folder, *processes):
    try:
        output = "".join(each.communicate(timeout=PATIENCE_SECONDS)[0] for each in processes)
    finally:
        for each in processes:
            each.terminate()
    assert [each.returncode for each in processes] == [0] * len(processes)
    assert list((folder / "temporary").iterdir()) == []
    return output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(folder, script):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return output_of(folder, start(folder, "-m", "torch.distributed.run", *flags, script))


def test_early_stopping_ships_the_same_weights_under_torchrun(tmp_path):
    in_job = run_example("early-stopping", tmp_path / "job", spec=TWO_RANKS)
    outside = torchrun(tmp_path, "examples/early-stopping/train.py")
    for line in (r"weights sha256: \w{64}", r"best: step \d+, val_loss [\d.]+"):
        assert [re.search(line, outside)[0]] == in_job.printed(line)


def test_ranks_without_a_process_group_agree_through_torchruns_store(tmp_path):
    setup = """
import os, types, laststep, torch
values = [0.0]
file = lambda checkpoint: checkpoint.directory / str(checkpoint.rank)
state = types.SimpleNamespace(
    save=lambda checkpoint: torch.save(values, file(checkpoint)),
    load=lambda checkpoint: values.extend(torch.load(file(checkpoint))),
)
update, weight = lambda step: values.append(float(step)), values.pop
"""
    (tmp_path / "train.py").write_text(setup + LOOP)
    assert sorted(torchrun(tmp_path, tmp_path / "train.py").splitlines()) == ENDINGS


def test_jax_processes_agree_through_their_coordinator(tmp_path):
    setup = f"""
import os, sys, jax, laststep.jax
jax.distributed.initialize(
    "127.0.0.1:{free_port()}", 2, int(sys.argv[1]), cluster_detection_method="deactivate"
)
state = laststep.jax.State({{"weight": jax.numpy.zeros(())}})
def update(step):
    state.value = {{"weight": state.value["weight"] * 0 + step}}
weight = lambda: float(state.value["weight"])
"""
    ranks = [start(tmp_path, "-c", setup + LOOP, rank, JAX_PLATFORMS="cpu") for rank in (0, 1)]
    assert re.findall("rank . of .*", output_of(tmp_path, *ranks)) == ENDINGS
