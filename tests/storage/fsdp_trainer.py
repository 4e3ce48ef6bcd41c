"""`fsdp_trainer.py FOLDER`: four steps of FSDP2. Each attempt notes the weights that it sees."""

import hashlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from trainer import note

import laststep
import laststep.torch


def digest(tensor):
    return hashlib.sha256(tensor.detach().numpy().tobytes()).hexdigest()


def main():
    dist.init_process_group("gloo")
    model = fully_shard(torch.nn.Linear(1024, 1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    job = laststep.join(laststep.torch.State(model=model, optimizer=optimizer))
    fetched = job.checkpoint.directory.rglob("*.safetensors") if job.checkpoint else ()
    note(
        "joined",
        step=job.step,
        weight=digest(model.weight.full_tensor()),
        fetched_bytes=sum(path.stat().st_size for path in fetched),
    )
    for step in job.steps(4):
        model(torch.rand(2, 1024)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        note("step", step=step + 1, weight=digest(model.weight.full_tensor()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
