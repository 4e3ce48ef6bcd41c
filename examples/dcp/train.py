"""An FSDP2 regression whose state is a `Stateful`, as written for torch.distributed.checkpoint."""

import argparse
import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import laststep.dcp

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", [dist.get_world_size()])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 31), nn.Tanh(), nn.Dropout(0.1), nn.Linear(31, 1))
for module in model[0], model[3], model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
torch.manual_seed(dist.get_rank())


class AppState:
    """Gives DCP the model and the optimizer under keys that do not depend on the sharding."""

    def state_dict(self):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optim": moments}

    def load_state_dict(self, state):
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
        )


job = laststep.join(laststep.dcp.State({"app": AppState()}, model=model))
for _ in job.steps(args.steps):
    x = torch.randn(16, 16)
    F.mse_loss(model(x), x[:, :1].sin()).backward()
    optimizer.step()
    optimizer.zero_grad()

with torch.no_grad():
    weights = torch.cat([weight.full_tensor().flatten() for weight in model.parameters()])
if dist.get_rank() == 0:
    print(f"updates: {int(next(iter(optimizer.state.values()))['step'])}")
    print(f"weights sha256: {hashlib.sha256(weights.numpy()).hexdigest()}")
dist.destroy_process_group()
