"""A small GPT in Megatron-Core, with tensor parallelism and the distributed optimizer, on GPUs."""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import distributed, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.transformer import TransformerConfig

import laststep.megatron  # added

LENGTH, BATCH = 16, 4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tensor-parallel", type=int, default=1)
args = parser.parse_args()

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(args.tensor_parallel)
torch.manual_seed(0)
tensor_parallel.model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=2,
    tensor_model_parallel_size=args.tensor_parallel,
)
model = GPTModel(config, get_gpt_layer_local_spec(), 256, LENGTH).cuda()
sharding = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
model = distributed.DistributedDataParallel(config, sharding, model)
settings = OptimizerConfig(lr=0.01, min_lr=0.001, use_distributed_optimizer=True)
optimizer = get_megatron_optimizer(settings, [model])
scheduler = OptimizerParamScheduler(
    optimizer, 0.0, 0.01, 0.001, 5, args.steps, "cosine", 0.01, 0.01, args.steps, "constant"
)

text = torch.tensor(list(Path(argparse.__file__).read_bytes()), device="cuda")
positions = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
replica = parallel_state.get_data_parallel_rank()
replicas = parallel_state.get_data_parallel_world_size()

steps = range(args.steps)
job = laststep.join(laststep.megatron.State(model, optimizer, scheduler=scheduler))  # added
steps = job.steps(args.steps)  # added
for step in steps:
    start = (step * replicas + replica) * BATCH * (LENGTH + 1)
    tokens = text[start : start + BATCH * (LENGTH + 1)].view(BATCH, -1)
    model.zero_grad_buffer()
    optimizer.zero_grad()
    model(tokens[:, :-1], positions, mask, labels=tokens[:, 1:]).mean().backward()
    distributed.finalize_model_grads([model])
    optimizer.step()
    scheduler.step(1)

weights = torch.cat([each.detach().flatten() for each in model.parameters()]).cpu()
if dist.get_rank() == 0:
    print(f"updates: {scheduler.num_steps}")
    print(f"weights sha256: {hashlib.sha256(weights.numpy()).hexdigest()}")
dist.destroy_process_group()
