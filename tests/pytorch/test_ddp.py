"""DDP resumes exactly. The tests use four ranks, since two numbers add alike in any order."""

import gc
import random
from contextlib import nullcontext
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import laststep
from laststep._resume_check import findings
from laststep.torch import Loader, State
from laststep.torch._parallel import ddp as _ddp
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

STEPS = 6


class Net(nn.Module):
    """A model with several gradient buckets, which runs its layers out of their order."""

    def __init__(self, width, sparse=False):
        super().__init__()
        self.head = nn.Linear(width, 3)
        self.entry = nn.Linear(8, width)
        self.words = nn.Embedding(5, width, sparse=sparse)
        self.norm = nn.BatchNorm1d(width)
        self.middle = nn.Linear(width, width)

    def forward(self, x):
        x = self.norm(self.entry(x) + self.words((x[:, 0] > 0).long()))
        return self.head(nn.functional.dropout(self.middle(x.relu()), 0.2, self.training))


class CountingHook:
    """A communication hook whose state changes the result."""

    def __init__(self):
        self.state = {"calls": 0}

    @staticmethod
    def hook(state, bucket):
        state["calls"] += 1
        bucket.buffer().mul_(1 + state["calls"] / 100)
        return allreduce_hook(None, bucket)


def train(folder, variant, start=None, save=()):
    torch.manual_seed(0)
    data = torch.randn(80, 8)
    # DDP's own bucket sizes, which the compiler insists on, need a wide net. Small is quicker.
    wide = variant in ("default", "compiled")
    width, buckets = (540, {}) if wide else (54, {"bucket_cap_mb": 0.01})
    buckets = {} if variant == "power" else buckets
    net = Net(width, sparse=variant == "sparse")
    seed = dist.get_rank() + (0 if start is None else 100)
    torch.manual_seed(seed), random.seed(seed), numpy.random.seed(seed)
    options = {
        "views": {"gradient_as_bucket_view": True},
        "static": {"static_graph": True},
        "unused": {"find_unused_parameters": True},
    }
    model = ddp = DistributedDataParallel(net, **buckets, **options.get(variant, {}))
    hook = CountingHook()
    if variant == "hook":
        ddp.register_comm_hook(hook.state, hook.hook)
    if variant == "power":
        # It starts collectives from callbacks, which gloo keeps in order only for one bucket.
        ddp.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    if variant == "compiled":
        model = torch.compile(ddp, backend="eager")
    if variant == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
    elif variant == "sparse":
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    loader = Loader(data, 5, shuffle=True)
    scores = []
    if variant == "frozen":
        gc.freeze()
    state = State(
        model=net if variant in ("inner", "frozen") else model,
        optimizer=optimizer,
        schedule=schedule,
        data=loader,
        hook=hook.state,
        scores=scores,
    )
    if start is not None:
        state.load(checkpoint_at(start[0], start[1]))
    state.prepare()
    batches = (batch for _ in iter(int, 1) for batch in loader)
    for step in range(0 if start is None else start[1], STEPS):
        if step in save:
            state.save(checkpoint_at(folder / str(step), step, blocking=step % 2 == 1)).result()
        with torch.no_grad():
            # Reads this rank's own BatchNorm statistics, before DDP replaces them.
            scores.append(net.eval()(data[:2]).sum().item())
        net.train()
        for syncs in (False, True) if variant == "accumulate" else (True,):
            with nullcontext() if syncs else ddp.no_sync():
                noise = random.random() + numpy.random.rand()
                (model(next(batches)) - noise).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if variant == "accumulate":
            with torch.no_grad():
                # After this, DDP skips its next broadcast of the buffers.
                ddp(next(batches))
    return dict(net.state_dict()), scores


def calm_then_resumed(folder, variant, steps):
    calm = train(folder, variant, save=steps)
    outcome = {
        step: same(calm, train(folder, variant, (folder / str(step), step))) for step in steps
    }
    if variant == "inner":
        broken = without_the_bucket_order(folder, variant, (folder / "2", 2))
        outcome["the narrow net shows the summing order too"] = not same(calm, broken)
    # Resumed, saved before any step and after one, and resumed again from each.
    train(folder / "again", variant, (folder / "2", 2), save=(2, 3))
    for step in (2, 3):
        outcome["again", step] = same(
            calm, train(folder, variant, (folder / f"again/{step}", step))
        )
    return outcome


@pytest.mark.parametrize(
    "variant",
    [
        *("inner", "frozen", "accumulate", "hook", "power", "views"),
        *("unused", "static", "sparse", "zero", "compiled"),
    ],
)
def test_resume_is_exact(tmp_path, variant):
    steps = (0, 2, 4) if variant == "static" else (0, 1, 2, 4)
    for outcome in run_ranks(4, calm_then_resumed, tmp_path, variant, steps):
        assert outcome == dict.fromkeys(outcome, True)


def without_the_bucket_order(*args):
    with mock.patch.object(_ddp, "replay_order"):
        return train(*args)


def test_new_processes_resume_exactly_and_only_thanks_to_the_bucket_order(tmp_path):
    calm = run_ranks(4, train, tmp_path, "default", save=(0, 1, 2, 4))
    for step in (0, 1, 2, 4):
        assert same(calm, run_ranks(4, train, tmp_path, "default", (tmp_path / str(step), step)))
    broken = run_ranks(4, without_the_bucket_order, tmp_path, "default", (tmp_path / "2", 2))
    assert not same(calm[0][0], broken[0][0])
    torch.testing.assert_close(calm[0][0]["head.weight"], broken[0][0]["head.weight"])


def wrap_after_join(beside_another):
    model = nn.Linear(1, 1)
    others = {"critic": DistributedDataParallel(nn.Linear(1, 1))} if beside_another else {}
    job = laststep.join(State(model=model, **others))
    wrapper = DistributedDataParallel(model)
    wrapper(torch.ones(1)).backward()
    with pytest.raises(laststep.UsageError, match=r"wrap it before join\(\)"):
        job.advance()
    return job.step


@pytest.mark.parametrize("beside_another", [False, True])
def test_a_model_that_is_wrapped_after_join_is_refused_before_its_first_step_counts(beside_another):
    assert run_ranks(3, wrap_after_join, beside_another) == [0] * 3


def static_graph_after_one_pass(folder):
    train(folder, "static", save=(1,))
    dist.barrier()
    train(folder, "static", (folder / "1", 1))
    return [(each.item, each.step) for each in findings.noted.differences]


def test_a_static_graph_that_was_saved_before_its_order_was_known_says_so(tmp_path):
    assert run_ranks(4, static_graph_after_one_pass, tmp_path) == [[("model", 1)]] * 4


def train_with_zero(join):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(3, 3))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in join(State(model=model, optimizer=optimizer, scheduler=scheduler)).steps(4):
        model(torch.randn(3) + dist.get_rank()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.state_dict()


def resume_with_zero(folder):
    attempts = Attempts(folder)
    assert same(attempts.finish(train_with_zero, preempt_at=[2]), train_with_zero(laststep.join))
    assert (attempts.edits, attempts.differences) == ([], [])


def test_a_job_with_a_zero_redundancy_optimizer_joins_and_resumes(tmp_path):
    run_ranks(2, resume_with_zero, tmp_path)
