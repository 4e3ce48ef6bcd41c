"""A small GPT that learns to write like Python's documentation, one character at a time."""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep
import laststep.torch

CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 32, 64, 4, 2, 0.05
VOCABULARY = 128  # ASCII


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))

    @torch.no_grad()
    def write(self, prompt, length):
        """Returns `prompt` followed by `length` characters that the model samples."""
        tokens = list(prompt.encode())
        for _ in range(length):
            logits = self(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
            tokens.append(int(torch.multinomial((logits / 0.6).softmax(-1), 1)))
        return bytes(tokens).decode()


def passages():
    """Returns Python's help text as rows that overlap by the one character to be predicted."""
    words = " ".join(topics.values()).split()
    text = " ".join(word for word in words if any(map(str.isalpha, word)))
    return torch.tensor(list(text.encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, CONTEXT)


def endless(loader):
    """Yields the loader's batches, epoch after epoch."""
    while True:
        yield from loader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150, help="optimizer updates")
    parser.add_argument("--output", help="a file for the final weights")
    args = parser.parse_args()

    torch.set_num_threads(1)
    distributed = "WORLD_SIZE" in os.environ
    if distributed:
        dist.init_process_group("gloo")
    rank = dist.get_rank() if distributed else 0
    torch.manual_seed(rank)  # DDP copies rank 0's weights; dropout differs from rank to rank

    gpt = GPT()
    model = DistributedDataParallel(gpt) if distributed else gpt
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, max(0.1, 1 - step / args.steps))
    )

    loader = laststep.torch.Loader(passages(), batch_size=16, shuffle=True)
    job = laststep.join(
        laststep.torch.State(model=model, optimizer=optimizer, schedule=schedule, data=loader)
    )
    batches = endless(loader)
    for step in job.steps(args.steps):
        batch = next(batches)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        job.report(loss=loss.item())
        if rank == 0 and (step == 0 or (step + 1) % 25 == 0):
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

    if rank == 0:
        weights = gpt.state_dict()
        digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
        print(f"sample: {gpt.eval().write('The ', 120)!r}")
        print(f"weights sha256: {digest.hexdigest()}", flush=True)
        if args.output:
            torch.save(weights, args.output)
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
