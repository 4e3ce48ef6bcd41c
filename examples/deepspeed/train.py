"""A small language model under ZeRO, in DeepSpeed's usual loop. The marked lines are laststep's."""

import argparse
import hashlib
from pathlib import Path

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import laststep.torch  # added

CONTEXT = 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--stage", type=int, default=3)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--local_rank", help="is passed by the deepspeed launcher")
args = parser.parse_args()

# On CPUs, DeepSpeed would first compile collectives of its own.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()[: 256 + CONTEXT]))
samples = text.unfold(0, CONTEXT + 1, 1)
loader = DataLoader(samples, batch_size=16, sampler=DistributedSampler(samples))
model = nn.Sequential(
    nn.Embedding(256, 16), nn.Flatten(), nn.Dropout(0.1), nn.Linear(CONTEXT * 16, 256)
)
config = {
    "train_micro_batch_size_per_gpu": 16,
    "gradient_accumulation_steps": 3,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}},
    "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 50_000},
}
engine, *_ = deepspeed.initialize(model=model, config=config)

job = laststep.join(laststep.torch.State(model=engine, data=loader))  # added
for epoch in range(args.epochs):
    loader.sampler.set_epoch(epoch)
    for batch in loader:
        batch = batch.to(engine.device)
        engine.backward(F.cross_entropy(engine(batch[:, :-1]), batch[:, -1]))
        engine.step()
        job.advance()  # added

with deepspeed.zero.GatheredParameters(list(model.parameters())):
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().float().cpu().numpy()
if engine.global_rank == 0:
    print(f"updates: {engine.global_steps}")
    print(f"weights sha256: {hashlib.sha256(weights).hexdigest()}")
torch.distributed.destroy_process_group()
