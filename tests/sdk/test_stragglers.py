"""Real PyTorch ranks, of which one is slowed, up to the operator's verdict on their reports."""

import concurrent.futures
import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import laststep
from laststep._telemetry import collectives, workload
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Work
from laststep_operator.plan.status.stragglers import judge
from tests.pytorch.ranks import run_ranks
from tests.sidecar.rig import Rig
from tests.support import wait

SLOW_RANK = 2
# Asleep, as a host is while its GPU works, so that four ranks do not compete for the cores.
STEP_SECONDS = 0.2


class Busy(nn.Linear):
    seconds = 0.0

    def forward(self, batch):
        time.sleep(self.seconds)
        return super().forward(batch)


class Nothing:
    def save(self, checkpoint):
        pass

    load = save


def train(environments, folder, kind, samples):
    rank = dist.get_rank()
    os.environ.update(environments[rank])
    # On a loaded machine, a rank on the busier core would really be a straggler.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    workload.SAMPLES, workload.SECONDS_BETWEEN_SAMPLES = samples, 0
    layers = [Busy(8, 8), Busy(8, 8)]
    model = nn.Sequential(*layers, *([nn.BatchNorm1d(8)] if kind == "slow loader" else []))
    if kind == "fully_shard":
        for module in (*layers, model):
            fully_shard(module)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    job = laststep.join(Nothing())
    for _ in job.steps():
        extra = 0.3 * STEP_SECONDS if rank == SLOW_RANK and (folder / "slow").exists() else 0
        loading = extra if kind == "slow loader" else 0
        time.sleep(loading)
        for layer in layers:
            layer.seconds = (STEP_SECONDS + extra - loading) / len(layers)
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        if rank == 0 and (folder / "stop").exists():
            job.stop()


class Training(Rig):
    """Its ranks are forked from a process that has imported torch."""

    def spawn(self, rank, pod):
        return {
            "RANK": str(rank),
            "WORLD_SIZE": "4",
            messages.SOCKET_VARIABLE: str(pod.socket),
            messages.TOKEN_VARIABLE: self.attempt.token,
        }

    def until(self, condition):
        def look():
            assert not self.running.done() or self.running.result()
            return condition([w for r in self.records.member_reports() for w in r.measures.work])

        return wait.until(look, 180)


@pytest.fixture
def training(tmp_path):
    def start(kind, samples):
        environments = rig.launch(workers=2, ranks=2)
        rig.running = pool.submit(run_ranks, 4, train, environments, tmp_path, kind, samples)
        return rig

    with Training(tmp_path / "checkpoints") as rig, concurrent.futures.ThreadPoolExecutor() as pool:
        yield start
        (tmp_path / "stop").touch()
        rig.running.result()


def test_a_calm_run_names_nobody_and_then_the_rank_that_is_slowed_by_30_percent(training, tmp_path):
    rig, verdicts = training("DDP", workload.SAMPLES), []

    def calm_for_long(work):
        verdicts.append(judge(work, None))
        return len(work) == 4 and rig.report(0).step > workload.SAMPLES + 10

    rig.until(calm_for_long)
    assert set(verdicts) == {None}
    (tmp_path / "slow").touch()
    rank, percent = rig.until(lambda work: judge(work, None))
    assert rank == SLOW_RANK
    assert 10 <= percent <= 60


@pytest.mark.parametrize("kind", ["fully_shard", "slow loader"])
def test_a_straggler_is_found_when_the_others_wait_in_the_forward_pass(training, tmp_path, kind):
    (tmp_path / "slow").touch()
    rig = training(kind, 12)
    rank, _ = rig.until(lambda work: len(work) == 4 and judge(work, None))
    assert rank == SLOW_RANK


def train_compiled(watched):
    graphs, step = [], 0
    torch.manual_seed(0)
    wrapper = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    model = torch.compile(wrapper, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    workload.SAMPLES, workload.SECONDS_BETWEEN_SAMPLES = 2, 0
    load = None
    for step in range(6):
        with wrapper.no_sync():
            model(torch.randn(4, 8))[0].sum().backward()
        model(torch.randn(4, 8))[dist.get_rank()].sum().backward()
        optimizer.step()
        if watched and step == 0:
            load = collectives.watch(0, 2, lambda: step)  # noqa: B023
    weights = copy.deepcopy(wrapper.module)[0].weight.tolist()
    return weights, len(graphs), bool(load and load.work)


def test_watching_changes_neither_the_weights_nor_what_is_compiled():
    (weights, graphs, _), _ = run_ranks(2, train_compiled, False)
    assert run_ranks(2, train_compiled, True)[0] == (weights, graphs, True)


def watch_switched(value):
    os.environ[collectives.SWITCH_VARIABLE] = value
    wrapper = DistributedDataParallel(nn.Linear(8, 8))
    return collectives.watch(
        0, 1, int
    ) is None, not wrapper.module.weight._post_accumulate_grad_hooks


@pytest.mark.parametrize(("value", "off"), [("0", True), ("False", True), ("1", False)])
def test_the_search_for_stragglers_can_be_switched_off(value, off):
    assert run_ranks(1, watch_switched, value) == [(off, off)]


class Device:
    """`torch.cuda`, for a GPU that runs behind its host. Times are in milliseconds."""

    def __init__(self):
        self.queued_until = self.done_until = 0
        self.capturing = False

    def current_stream(self, device):
        return self

    def is_current_stream_capturing(self):
        return self.capturing

    def Event(device, enable_timing):
        class Event:
            def record(self, stream):
                self.time = stream.queued_until

            def query(self):
                assert not device.capturing
                return self.time <= device.done_until

            def elapsed_time(self, later):
                assert enable_timing and self.query() and later.query()
                return later.time - self.time

        return Event()


def test_on_a_gpu_the_streams_time_counts_and_no_event_is_read_early():
    device, step = Device(), 0
    timeline = collectives.CudaTimeline(device, "cuda:0")
    load = workload.Workload(5, timeline, lambda: step, clock=lambda: step)
    for step in range(2 * workload.SAMPLES):
        device.done_until, device.capturing = device.queued_until - 3000, step == 9
        for working, waiting in (250, 100), (500, 150):
            device.queued_until += working
            if load.is_watching():
                load.begin_wait()
                device.queued_until += waiting
                load.end_wait()
    assert load.work == Work(5, 0.75, 0.75, 1.0)
