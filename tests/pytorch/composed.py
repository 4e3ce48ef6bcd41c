"""A training script that is composed from a seed, written with laststep or with plain PyTorch."""

import copy
import gc
import itertools
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import laststep.torch
from tests.pytorch.test_changing_state import WarmUp

STEPS, EPOCH, BATCH = 12, 5, 2
MESHES = {
    "one rank": {"dp": 1},
    "ddp": {"dp": 3},
    "fsdp": {"dp": 2},
    "hsdp": {"dp_replicate": 2, "dp_shard": 2},
    "tensor": {"dp": 2, "tp": 2},
    "pipeline": {"pp": 2, "dp": 2},
    "context": {"dp": 2, "cp": 2},
}
HABITS = (
    *("unfreeze", "added group", "counter", "buffer", "dropout", "average", "accumulation"),
    *("zero first", "peek", "frozen heap", "named mesh"),
)
RATES = ("constant", "tensor", "cosine", "nested", "by hand")
LOOPS = ("steps", "zip", "epochs", "capped epochs", "prefetcher")


@dataclass(frozen=True)
class Plan:
    mesh: str
    loop: str
    rate: str
    habits: tuple
    preempt_at: tuple

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        return cls(
            list(MESHES)[seed % len(MESHES)],
            LOOPS[seed % len(LOOPS)],
            draw.choice(RATES),
            tuple(each for each in HABITS if draw.random() < 0.4),
            tuple(sorted(draw.sample(range(1, STEPS), draw.randint(1, 3)))),
        )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 8), nn.Linear(8, 4)
        self.dropout, self.gain = nn.Dropout(0.0), 1.0
        self.register_buffer("shift", torch.zeros(()), persistent=False)

    def forward(self, x):
        return self.gain * self.dropout(self.down(self.up(self.body(x)).tanh())) + self.shift


class PlainJob:
    """What a script without laststep has in its place: a count."""

    step = 0

    def steps(self, total):
        while self.step < total:
            yield self.step
            self.step += 1

    def advance(self):
        self.step += 1

    def finish(self):
        pass


def parallel(plan, net):
    """Returns the mesh, this rank's data-parallel place, and a forward and backward pass."""
    sizes = MESHES[plan.mesh]
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if plan.mesh == "hsdp":
        place = dist.get_rank(), 4
    else:
        place = mesh["dp"].get_local_rank(), sizes["dp"]
    model = net
    if plan.mesh == "tensor":
        parallelize_module(net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if plan.mesh in ("ddp", "pipeline"):
        group = mesh["dp"].get_group()
        model = DistributedDataParallel(net, process_group=group, bucket_cap_mb=0.0001)
    elif plan.mesh != "one rank":
        whole = mesh._flatten("dp_cp") if plan.mesh == "context" else mesh
        fully_shard(net, mesh=mesh["dp"] if plan.mesh == "tensor" else whole)
    if plan.mesh != "pipeline":
        part = mesh["cp"].get_local_rank() if plan.mesh == "context" else slice(None)
        return mesh, place, lambda x: F.mse_loss(model(x[:, part]), x[:, part].sin()).backward()
    index = mesh["pp"].get_local_rank()
    shapes = [torch.zeros(1, 2, 4, requires_grad=needs) for needs in (bool(index), True)]
    stage = PipelineStage(
        model, index, 2, torch.device("cpu"), *shapes, group=mesh["pp"].get_group()
    )
    pipeline = ScheduleGPipe(stage, BATCH, loss_fn=F.mse_loss)
    return mesh, place, lambda x: pipeline.step(target=x.sin()) if index else pipeline.step(x)


def one_ahead(batches):
    batch = next(batches)
    for following in batches:
        yield batch
        batch = following
    yield batch


def script(join, plan):
    """With no `join`, nothing of laststep is used. Returns the weights and the samples seen."""
    has = plan.habits.__contains__
    torch.manual_seed(dist.get_rank() // 2 if plan.mesh == "pipeline" else 0)
    net = Net()
    net.body.requires_grad_(not has("unfreeze"))
    average = copy.deepcopy(net.body).requires_grad_(False)
    mesh, (replica, replicas), forward_and_backward = parallel(plan, net)
    torch.manual_seed(100 + replica)

    # The schedulers of these rates cannot take another group, in plain PyTorch either.
    adds_group = has("added group") and plan.rate not in ("cosine", "nested")
    first = [*net.up.parameters(), *net.down.parameters()] if adds_group else net.parameters()
    rate = torch.tensor(0.03) if plan.rate == "tensor" else 0.03
    optimizer = torch.optim.AdamW(first, lr=rate)
    schedulers = []
    if plan.rate in ("cosine", "nested"):
        cosine = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        schedulers = [WarmUp(optimizer, cosine) if plan.rate == "nested" else cosine]

    count = EPOCH * BATCH * replicas
    data = torch.randn(count, 2, 4, generator=torch.Generator().manual_seed(0))
    progress, seen = {"epoch": 0}, []
    if join:
        loader = laststep.torch.Loader(data, BATCH, mesh=mesh if has("named mesh") else None)
    else:
        sampler = DistributedSampler(data, replicas, replica, shuffle=False)
        loader = DataLoader(data, BATCH, sampler=sampler, generator=torch.Generator())
    if has("peek"):
        next(iter(loader))
    if has("frozen heap"):
        gc.freeze()
    job = PlainJob()
    if join:
        items = {"model": net, "optimizer": optimizer, "average": average, "data": loader}
        job = join(laststep.torch.State(**items, schedule=schedulers, progress=progress, seen=seen))

    def train(batch):
        step = job.step
        if step == 4:
            net.body.requires_grad_(True)
            net.dropout.p = 0.3 * has("dropout")
            if adds_group:
                optimizer.add_param_group({"params": net.body.parameters(), "lr": 0.01})
        net.gain *= 0.95 if has("counter") else 1
        net.shift += 0.1 * has("buffer")
        if plan.rate == "tensor":
            rate.fill_(0.03 / (1 + step))
        if plan.rate == "by hand" and step % 3 == 2:
            optimizer.param_groups[0]["lr"] /= 2
        period = 3 if has("accumulation") else 1
        if has("zero first") and step % period == 0:
            optimizer.zero_grad()
        seen.append(batch.sum().item())
        forward_and_backward(batch)
        if step % period == period - 1:
            optimizer.step()
            if not has("zero first"):
                optimizer.zero_grad()
            for each in schedulers:
                each.step()
        if has("average"):
            average.bias.lerp_(whole(net.down.bias), 0.1)

    endless = (batch for _ in itertools.count() for batch in loader)
    if plan.loop == "zip":
        for _, batch in zip(job.steps(STEPS), endless, strict=False):
            train(batch)
    elif plan.loop in ("steps", "prefetcher"):
        batches = one_ahead(endless) if plan.loop == "prefetcher" else endless
        for _ in job.steps(STEPS):
            train(next(batches))
    else:
        for epoch in range(progress["epoch"], 4 if plan.loop == "capped epochs" else 3):
            progress["epoch"] = epoch
            for batch in itertools.islice(loader, 3 if plan.loop == "capped epochs" else None):
                train(batch)
                job.advance()
        job.finish()
    return [whole(each) for each in net.parameters()], average.bias.clone(), seen, job.step


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()
