"""Trains under DDP or FSDP2, and prints a digest of each rank's weights.

The arguments are the type of device, and `ddp` or `fsdp2`. With `SIGSTOP_AT` or `SIGKILL_AT`, rank
1 sends itself that signal in that step of the first attempt.
"""

import hashlib
import os
import signal
import sys

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import laststep
import tests.pytorch.old_releases  # noqa: F401
from laststep.torch import State

kind, wrapper = sys.argv[1:]
# Not LOCAL_RANK, since all local pods see the same GPUs.
device = torch.device(kind, int(os.environ["RANK"])) if kind == "cuda" else torch.device(kind)
if kind == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
rank, is_first = distributed.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 33), nn.Dropout(0.2), nn.Linear(33, 1)).to(device)
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = init_device_mesh(kind, (distributed.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
torch.manual_seed(rank)

job = laststep.join(State(model=model, optimizer=optimizer, scheduler=scheduler))
print(f"rank {rank} begins at step {job.step}")
for step in job.steps(20):
    loss = model(torch.rand(4, 8, device=device)).square().mean()
    for fault in (signal.SIGSTOP, signal.SIGKILL):
        if is_first and (str(step), rank) == (os.environ.get(f"{fault.name}_AT"), 1):
            os.kill(os.getpid(), fault)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
    job.report(loss=loss)

shards = [each.to_local() if wrapper == "fsdp2" else each for each in model.parameters()]
digest = hashlib.sha256(b"".join(each.detach().cpu().numpy().tobytes() for each in shards))
print(f"rank {rank} ends with {digest.hexdigest()}")
distributed.destroy_process_group()
