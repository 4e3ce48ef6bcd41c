"""A small GPT on a mesh of pipeline, data and tensor parallelism, trained on Python's help text.

There are two pipeline stages, each split over two tensor-parallel ranks. All further ranks are data
parallel, so the job runs on 4, 8 or 16 ranks, and can change between those sizes.
"""

import argparse
import hashlib
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import laststep
import laststep.torch

CONTEXT, WIDTH, HEAD_WIDTH = 32, 64, 16
VOCABULARY = 128  # ASCII
STAGES, TENSOR_RANKS, MICRO_BATCHES, GLOBAL_BATCH = 2, 2, 2, 32
TENSOR_PLAN = {
    **{name: ColwiseParallel() for name in ("query", "key", "value", "up")},
    **{name: RowwiseParallel() for name in ("mix", "down")},
}


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.attention_norm(x)
        # Each tensor-parallel rank computes its own heads.
        heads = [
            each(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        ]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class Stage(nn.Module):
    """A pipeline stage of one block. The first also has the embeddings, and the last the head."""

    def __init__(self, index, dropout):
        super().__init__()
        self.is_first = index == 0
        self.block = Block(dropout)
        if self.is_first:
            self.tokens = nn.Embedding(VOCABULARY, WIDTH)
            self.positions = nn.Embedding(CONTEXT, WIDTH)
        else:
            self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))

    def forward(self, x):
        if self.is_first:
            return self.block(self.tokens(x) + self.positions(torch.arange(CONTEXT)))
        return self.head(self.block(x))


def passages():
    """Returns Python's help text as rows that overlap by the one character to be predicted."""
    text = " ".join(" ".join(topics.values()).split())
    return torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, CONTEXT)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def pipeline_of(model, mesh):
    """Returns the pipeline schedule for this rank's stage."""
    # The stage is given its shapes, so that it makes no trial pass that would draw dropout masks.
    index, size = mesh["pp"].get_local_rank(), GLOBAL_BATCH // mesh["dp"].size() // MICRO_BATCHES
    tokens = torch.zeros(size, CONTEXT, dtype=torch.long)
    hidden = torch.zeros(size, CONTEXT, WIDTH, requires_grad=True)
    logits = torch.zeros(size, CONTEXT, VOCABULARY, requires_grad=True)
    inputs, outputs = (tokens, hidden) if index == 0 else (hidden, logits)
    group = mesh["pp"].get_group()
    stage = PipelineStage(model, index, STAGES, torch.device("cpu"), inputs, outputs, group=group)
    return ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=cross_entropy)


def digest_of_all_shards(model):
    """Returns a hash of the weights on all ranks, by which two runs can be compared."""
    own = b"".join(each.to_local().numpy().tobytes() for each in model.state_dict().values())
    shards = [None] * dist.get_world_size()
    dist.all_gather_object(shards, own)
    return hashlib.sha256(b"".join(shards)).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="optimizer updates")
    parser.add_argument("--dropout", type=float, default=0.05)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    replicas = dist.get_world_size() // (STAGES * TENSOR_RANKS)
    shape, names = (STAGES, replicas, TENSOR_RANKS), ("pp", "dp", "tp")
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    index = mesh["pp"].get_local_rank()

    torch.manual_seed(index)
    model = Stage(index, args.dropout)
    parallelize_module(model.block, mesh["tp"], TENSOR_PLAN)
    fully_shard(model, mesh=mesh["dp"])
    # Tensor-parallel ranks hold the same activations, so they need the same dropout masks.
    torch.manual_seed(STAGES * (1 + mesh["dp"].get_local_rank()) + index)
    pipeline = pipeline_of(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=5)

    batch_size = GLOBAL_BATCH // replicas
    loader = laststep.torch.Loader(passages(), batch_size, shuffle=True, drop_last=True, mesh=mesh)
    job = laststep.join(
        laststep.torch.State(model=model, optimizer=optimizer, schedule=schedule, data=loader)
    )
    batches = (batch for _ in range(args.steps) for batch in loader)
    for step in job.steps(args.steps):
        batch, losses = next(batches), []
        if index == 0:
            pipeline.step(batch[:, :-1])
        else:
            pipeline.step(target=batch[:, 1:], losses=losses)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loss = torch.tensor(sum(each.item() for each in losses), dtype=torch.float64)
        dist.all_reduce(loss)  # only the last stage knows it
        loss /= MICRO_BATCHES * replicas * TENSOR_RANKS
        job.report(loss=loss)
        if job.rank == 0:
            print(f"step {step + 1}: loss {loss:.5f}", flush=True)

    digest = digest_of_all_shards(model)
    if job.rank == 0:
        print(f"weights sha256: {digest}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
