"""The job with real process groups: failed saves, DTensors as metrics, the best, and own states."""

import gc
import itertools
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import laststep
import laststep.torch
from laststep._adapters.base import Adapter
from laststep._runtime import peers, scratch
from laststep._saving.ddp_order import DdpOrder
from laststep._saving.lockstep import Lockstep
from laststep._saving.save_task import SaveTask
from laststep_common.protocol import messages
from laststep_common.protocol.messages import Save, SaveResult
from tests.pytorch.ranks import checkpoint_at, run_ranks, same
from tests.sidecar.conftest import rig

__all__ = ["rig"]


class Nothing:
    save = load = id


def write(checkpoint):
    """Saves a state as if the disk of rank 0 were full."""
    if checkpoint.rank == 0:
        Path("/dev/full").write_text("0")


def write_then_barrier(checkpoint):
    write(checkpoint)
    dist.barrier()


def barrier_then_write(checkpoint):
    dist.barrier()
    write(checkpoint)


def write_in_future(checkpoint):
    dist.barrier()
    return ThreadPoolExecutor(1).submit(write, checkpoint)


def write_then_hand_over(checkpoint):
    write(checkpoint)
    return Future()


def finalised_by(function):
    class Handle:
        def __init__(self, checkpoint):
            self.done, self.result = bool, lambda: function(checkpoint)

    return Handle


SAVES = {
    "no collective": (object, write, "trains on"),
    "after its collectives": (object, barrier_then_write, "trains on"),
    "in a future": (Adapter, write_in_future, "trains on"),
    "in result, after its collectives": (object, finalised_by(barrier_then_write), "trains on"),
    "before a collective": (object, write_then_barrier, "ends"),
    "in result, before a collective": (object, finalised_by(write_then_barrier), "ends"),
    "while the others' saves go on": (object, write_then_hand_over, "ends"),
    "in an adapter": (Adapter, write, "ends"),
}


def fail_each_save(folder):
    outcomes = {}
    for ordinal, (name, (base, function, _)) in enumerate(SAVES.items()):
        state, delivered = type("State", (base,), {"save": staticmethod(function)})(), []
        blank = SaveResult(Save(ordinal, 1, "periodic"))
        saving = SaveTask(
            checkpoint_at(folder), blank, delivered.append, Lockstep(state, 2, "test")
        )
        try:
            saving.start(state, None)
            if function is not write_then_hand_over:
                saving.wait()
            outcome = "trains on"
        except laststep.SaveFailed as failure:
            assert "No space left" in str(failure)
            outcome = "ends"
            if "before a collective" in name:
                dist.barrier()  # where the other rank is waiting
        outcomes[name] = outcome, [bool(result.error) for result in delivered]
        total = torch.ones(())
        dist.all_reduce(total)
        assert total == 2
    return outcomes


def test_a_save_that_raises_ends_the_attempt_unless_the_ranks_are_in_step(tmp_path):
    failing, other = run_ranks(2, fail_each_save, tmp_path)
    assert failing == {name: (outcome, [True]) for name, (*_, outcome) in SAVES.items()}
    assert {outcome for outcome, _ in other.values()} == {"trains on"}


def save_into_a_file(folder):
    delivered, calls = [], []
    state = type("State", (Adapter,), {"save": lambda *_: calls.append(dist.barrier())})()
    checkpoint = checkpoint_at(folder / ("file/step" if dist.get_rank() == 0 else "step"))
    saving = SaveTask(checkpoint, SaveResult(Save(0, 1, "periodic")), delivered.append)
    saving.start(state, None)
    saving.wait()
    return len(calls), delivered[0].error


def test_a_rank_that_cannot_make_the_folder_still_joins_the_collectives(tmp_path):
    (tmp_path / "file").touch()
    (calls, error), other = run_ranks(2, save_into_a_file, tmp_path)
    assert (calls, "NotADirectoryError" in error, other) == (1, True, (1, None))


def report_dtensors():
    mesh, job, heard = init_device_mesh("cpu", (2,)), laststep.join(Nothing()), []
    job._listeners.append(lambda step, metrics: heard.append(metrics["loss"]))
    if job.rank == 0:
        uses = [
            lambda value: job.report(loss=value),
            lambda value: job.save({"loss": value}),
            lambda value: setattr(job.train_state, "consumed_train_samples", value),
        ]
        for use, placement in itertools.product(uses, [Partial(), Shard(0)]):
            value = DTensor.from_local(torch.ones(1), mesh, [placement], shape=(1,), stride=(1,))
            with pytest.raises(TypeError, match=r"DTensor .* full_tensor\(\)"):
                use(value)
        job.report(loss=DTensor.from_local(torch.tensor(3.0), mesh, [Replicate()]))
        assert [(type(value), value.item()) for value in heard] == [(torch.Tensor, 3)]
    return dist.group.WORLD._get_sequence_number_for_group()


def test_one_rank_reports_a_dtensor_without_a_collective_or_is_refused():
    first, second = run_ranks(2, report_dtensors)
    assert first == second


def ship_the_best(folder):
    os.environ[scratch.VARIABLE] = str(folder)
    for name in ("RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    outcomes = []
    for stop_at in (3, 5):  # a second run in the process is not ended by the first one's stop
        model = DistributedDataParallel(nn.Linear(64, 64))
        state = laststep.torch.State(model=model)
        job = laststep.join(state)
        for step in job.steps(9):
            model(torch.ones(64)).sum().backward()
            model.module.weight.data.fill_(step)
            job.save({"val_loss": abs(step - 2)} if job.rank == 0 else {}, only_if_best=True)
            if job.rank == 1 and step == stop_at:
                job.stop()
        state.load(job.best)
        outcomes.append((job.step, job.best.step, model.module.weight.unique().tolist()))
    return (job.rank, job.world_size), outcomes


def test_outside_a_job_all_ranks_load_the_best_by_rank_0s_metrics(tmp_path):
    expected = [(5, 3, [2.0]), (7, 3, [2.0])]
    assert run_ranks(3, ship_the_best, tmp_path) == [((rank, 3), expected) for rank in range(3)]
    assert list(tmp_path.iterdir()) == []


def save_on_hosts_that_share_nothing(folder):
    if dist.get_rank():
        use = scratch.use
        scratch.use = lambda shared, rank: use(folder / "another host" / shared.name, rank)
    os.environ[scratch.VARIABLE] = str(folder)
    with pytest.raises(laststep.UsageError, match=f"all ranks share.*rank 1.*{scratch.VARIABLE}"):
        laststep.join(Nothing()).save({"loss": 1}, only_if_best=True)


def test_outside_a_job_ranks_without_a_shared_folder_are_refused(tmp_path):
    run_ranks(2, save_on_hosts_that_share_nothing, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("breaks", ["before", "after"])
@pytest.mark.parametrize("held", [False, True], ids=["dropped", "held"])
def test_an_iteration_that_breaks_counts_if_it_has_made_its_update(breaks, held):
    weight = nn.Parameter(torch.zeros(()))
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1), -torch.ones(())
    job = laststep.join(Nothing())
    steps = enumerate(job.steps(9)) if held else job.steps(9)
    for _ in tqdm(steps):
        if breaks == "before" and job.step == 3:
            break
        optimizer.step()
        if breaks == "after" and job.step == 3:
            break
    if held:
        job.finish()
    assert (job.done, job.step, job.train_state.step) == (True, weight.item(), weight.item())


def enter(environments):
    os.environ.update(environments[dist.get_rank()])


def run_in_job(rig, ranks, function, *arguments, **policy):
    rig.launch(workers=1, ranks=ranks, **policy)
    for puppet in rig.ranks:
        puppet.kill()
    environments = [
        {
            "RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            messages.SOCKET_VARIABLE: str(rig.pods[0].socket),
            messages.TOKEN_VARIABLE: rig.attempt.token,
        }
        for rank in range(ranks)
    ]
    return run_ranks(ranks, function, environments, *arguments)


def break_with_one_optimizer(environments):
    enter(environments)
    job, optimizer = laststep.join(Nothing()), torch.optim.SGD([nn.Parameter(torch.zeros(()))])
    for step in job.steps(9):
        if job.rank == 1:
            optimizer.step()
        if step == 2:
            break
    return job.step


def test_a_rank_without_an_optimizer_counts_the_last_iteration_as_the_others_do(rig):
    assert run_in_job(rig, 2, break_with_one_optimizer) == [3, 3]
    assert rig.commits == [(3, "final")]


def vote_late():
    peers.VOTE_SECONDS = 0
    channel = peers.Peers.of_process_group("test")
    verdict = channel.rank == 0 and channel.vote("count", True)
    dist.barrier()
    return channel.vote("count", True) if channel.rank else verdict


def test_a_vote_that_one_rank_misses_fails_on_all():
    assert run_ranks(2, vote_late) == [False, False]


def train_with_own_state(environments, total, delegates=False):
    if environments:
        enter(environments)
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(*(nn.Linear(33, 33) for _ in range(3))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    class Own:
        def save(self, checkpoint):
            torch.save(model.state_dict(), checkpoint.directory / f"{checkpoint.rank}.pt")

        def load(self, checkpoint):
            model.load_state_dict(torch.load(checkpoint.directory / f"{checkpoint.rank}.pt"))

    gc.freeze()
    inner = laststep.torch.State(model=model)
    job = laststep.join(SimpleNamespace(save=inner.save, load=inner.load) if delegates else Own())
    for step in job.steps(total):
        torch.manual_seed(10 * step + job.rank)
        optimizer.zero_grad()
        model(torch.randn(4, 33)).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


@pytest.mark.parametrize("delegates", [False, True], ids=["alone", "around a State"])
def test_ddp_resumes_bit_for_bit_with_a_scripts_own_state(rig, delegates):
    undisturbed = run_ranks(3, train_with_own_state, None, 4)
    run_in_job(rig, 3, train_with_own_state, 2, delegates)
    assert same(run_in_job(rig, 3, train_with_own_state, 4, delegates), undisturbed)
    assert rig.commits == [(2, "final"), (4, "final")]


ZIPS = {
    "steps first": lambda job, loader: zip(job.steps(99), loader, strict=False),
    "loader first": lambda job, loader: zip(loader, job.steps(99), strict=False),
    "in a bar": lambda job, loader: tqdm(zip(loader, job.steps(99), strict=False)),
    "with bars": lambda job, loader: zip(tqdm(loader), tqdm(job.steps(99)), strict=False),
}


def train_on_a_zip(environments, form, saves_at):
    enter(environments)
    seen, loader = [], laststep.torch.Loader(range(4), batch_size=1)
    job = laststep.join(laststep.torch.State(data=loader, seen=seen))
    for pair in ZIPS[form](job, loader):
        seen += [each.item() for each in pair if torch.is_tensor(each)]
        if job.step + 1 == saves_at:
            job.save()
    return job.checkpoint and job.checkpoint.step, seen, job.step, job.done


@pytest.mark.parametrize("form", ZIPS)
@pytest.mark.parametrize("saves_at", [2, 4], ids=["early", "at the last step"])
def test_a_zip_with_a_loader_ends_the_same_way_when_it_is_resumed(rig, form, saves_at):
    ending = [0, 1, 2, 3], 4, True
    assert run_in_job(rig, 1, train_on_a_zip, form, saves_at) == [(None, *ending)]
    assert rig.commits == [(saves_at, "manual"), (4, "final")]
    (final,) = rig.path.glob(f"*{rig.records.history()[0].uuid}")
    rig.kill()
    shutil.rmtree(final)
    assert run_in_job(rig, 1, train_on_a_zip, form, None) == [(saves_at, *ending)]
    assert rig.commits == [(saves_at, "manual"), (4, "final")]


@pytest.mark.parametrize(("ranks", "differs"), [(2, False), (3, True)])
def test_ddp_after_join_is_a_difference_only_where_it_changes_the_sums(
    tmp_path, caplog, ranks, differs
):
    (tmp_path / "laststep-ddp-00000.json").write_text("{}")
    DdpOrder().load(checkpoint_at(tmp_path, writers=ranks), ranks)
    assert ("Wrap it before" in caplog.text) == differs
