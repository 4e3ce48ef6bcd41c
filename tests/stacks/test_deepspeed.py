"""A DeepSpeed engine keeps training state where `State` does not look, and is refused."""

import os
import subprocess
import sys

from tests.stacks.environments import stack_variables
from tests.support.ports import free_ports

SCRIPT = """
import deepspeed, torch
import laststep, laststep.torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled now
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
net = torch.nn.Linear(2, 2)
inner = torch.optim.AdamW(net.parameters())
zero = {"stage": 1, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
engine, wrapped, _, _ = deepspeed.initialize(model=net, optimizer=inner, config=config)
for items in (
    {"model": engine},
    {"model": engine, "optimizer": inner},
    {"model": net, "optimizer": wrapped},
    {"model": net, "optimizer": inner},
    {"model": net},
):
    try:
        laststep.join(laststep.torch.State(**items))
    except (TypeError, laststep.UsageError) as error:
        print("refused:", error)
"""


def test_an_engine_is_refused_however_its_parts_are_passed():
    [port] = free_ports(1)
    environment = os.environ | {
        **stack_variables("deepspeed"),
        "DS_ACCELERATOR": "cpu",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **dict.fromkeys(("RANK", "LOCAL_RANK"), "0"),
        "WORLD_SIZE": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    refusals = [line for line in done.stdout.splitlines() if line.startswith("refused:")]
    assert len(refusals) == 5
    assert all("DeepSpeed engine" in each and "engine.save_checkpoint" in each for each in refusals)
