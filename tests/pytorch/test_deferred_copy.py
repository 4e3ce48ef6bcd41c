"""A background save whose copy of the tensors overlaps the next step."""

import contextlib
import copy
import dataclasses
import threading

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from laststep.torch import State
from laststep.torch._checkpoint import snapshot
from laststep_common import host_memory
from laststep_common.formats import shared_memory
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

WIDTH = 32
MATRIX = 4 * WIDTH * WIDTH
ALL = 6 * MATRIX  # two weights, each with two moments


class Run:
    """A small training run, of whose tensors only the matrices are large enough to be deferred."""

    def __init__(self, wrap=lambda model: None):
        torch.manual_seed(0)
        layers = [nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)]
        wrap(model := nn.Sequential(*layers))
        self.model, self.optimizer = model, torch.optim.AdamW(model.parameters())
        self.state = State(model=self.model, optimizer=self.optimizer)
        self.step()

    @property
    def weight(self):
        return self.model[1].weight

    @property
    def moment(self):
        return self.optimizer.state[self.weight]["exp_avg"]

    def backward(self):
        self.model(torch.arange(WIDTH)).pow(3).sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self):
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        found = [*self.model.state_dict().values(), *moments]
        return [getattr(each, "_local_tensor", each) for each in found]

    def values(self):
        return [each.clone() for each in self.tensors()]


@pytest.fixture(autouse=True)
def deferring(monkeypatch):
    monkeypatch.setattr(snapshot, "_SMALLEST_DEFERRED", MATRIX // 2)
    of_other_tests = tuple(thread.name for thread in threading.enumerate())
    monkeypatch.setattr(snapshot, "_HARMLESS_THREADS", snapshot._HARMLESS_THREADS + of_other_tests)
    yield
    snapshot.release_tensors()


@contextlib.contextmanager
def held_save(run, checkpoint):
    """Starts a save, holds its thread until the block ends, and yields the bytes left to copy."""
    go, complete = threading.Event(), snapshot.Snapshot.complete
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot.Snapshot, "complete", lambda self: go.wait(120) and complete(self))
        saving = run.state.save(checkpoint)
        try:
            yield sum(move[-1] for each in snapshot._pending for move in each._moves)
        finally:
            go.set()
            saving.result()


def saved_values(checkpoint, *arguments):
    other = Run(*arguments)
    other.state.load(checkpoint)
    return other.values()


def swap_with_an_average(run):
    average = torch.ones_like(run.weight)
    run.weight.data, average = average, run.weight.data
    average.mul_(0.5)


def renormalize_in_the_forward_pass(run):
    run.model[0].max_norm = 0.1
    run.backward()


def step_in_the_backward_pass(run):
    for each in run.model.parameters():
        each.register_post_accumulate_grad_hook(
            lambda _, own=torch.optim.SGD([each]): own.step()  # noqa: B008
        )
    run.backward()


def climb_as_sam_does(run):
    run.backward()
    with torch.no_grad():
        parameters = list(run.model.parameters())
        torch._foreach_add_(parameters, [each.grad for each in parameters], alpha=0.05)


def offload_and_restore(run):
    kept, storage = run.weight.detach() + 1, run.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(kept.nbytes)
    run.weight.data.copy_(kept)


EDITS = {
    "clipping": lambda run: run.weight.data.clamp_(-0.01, 0.01),
    "a new NumPy view": lambda run: run.weight.detach().numpy().fill(1),
    "a new DLPack view": lambda run: numpy.from_dlpack(run.moment).fill(1),
    "the storage": lambda run: run.weight.untyped_storage().fill_(0),
    "schedule-free": lambda run: run.weight.data.lerp_(run.moment, 0.5),
    "reset moments": lambda run: run.moment.zero_(),
    "load_state_dict": lambda run: run.model.load_state_dict(
        {key: each + 1 for key, each in run.model.state_dict().items()}
    ),
    "another type and back": lambda run: run.model.bfloat16().float(),
    "moving average": swap_with_an_average,
    "max_norm": renormalize_in_the_forward_pass,
    "optimizer in backward": step_in_the_backward_pass,
    "SAM": climb_as_sam_does,
    "offloading": offload_and_restore,
    "a step": Run.step,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_during_the_copy_changes_neither_the_checkpoint_nor_training(tmp_path, edit):
    calm, run = Run(), Run()
    expected = run.values()
    with held_save(run, checkpoint := checkpoint_at(tmp_path)) as deferred:
        assert deferred == ALL
        EDITS[edit](run)
        assert not same(run.values(), expected)
    EDITS[edit](calm)
    for each in calm, run:
        each.step()
    assert same(run.values(), calm.values())
    assert same(saved_values(checkpoint), expected)


VIEWS = {
    "NumPy": lambda run: run.weight.detach().numpy(),
    "DLPack of a weight": lambda run: numpy.from_dlpack(run.weight.detach()),
    "DLPack of a moment": lambda run: numpy.from_dlpack(run.moment),
    "data": lambda run: run.weight.data,
    "shared memory": lambda run: run.moment.share_memory_(),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_tensor_with_a_view_on_it_is_copied_at_once_and_keeps_that_view(tmp_path, kind):
    run = Run()
    view, expected = VIEWS[kind](run), run.values()
    with held_save(run, checkpoint := checkpoint_at(tmp_path)) as deferred:
        assert deferred == ALL - MATRIX
        view[:] = 7
        run.weight.data.add_(1)
        run.moment.add_(1)
        assert (view == 8).all()
    assert same(saved_values(checkpoint), expected)


@pytest.mark.parametrize("in_memory", [False, True], ids=["staging", "memory tier"])
def test_in_an_ordinary_loop_every_save_is_deferred_and_no_tensor_moves(tmp_path, in_memory):
    run = Run()
    addresses = [each.data_ptr() for each in run.tensors()]
    for name in "ab":
        expected = run.values()
        checkpoint = checkpoint_at(tmp_path / name)
        checkpoint = dataclasses.replace(checkpoint, memory=tmp_path if in_memory else None)
        with held_save(run, checkpoint) as deferred:
            run.step()
            assert (deferred, snapshot._pending) == (ALL, [])
        run.state._writer._last._thread.join()
        assert same(saved_values(checkpoint), expected)
    assert [each.data_ptr() for each in run.tensors()] == addresses
    assert same(copy.deepcopy(run.model).state_dict(), run.model.state_dict())
    shared_memory.clear(tmp_path)


def test_all_is_copied_at_once_where_deferring_may_do_harm(tmp_path, monkeypatch):
    def deferred(name, reason="periodic", steps=1):
        for _ in range(steps):
            run.step()
        checkpoint = dataclasses.replace(checkpoint_at(tmp_path / name), reason=reason)
        with held_save(run, checkpoint) as size:
            pass
        run.state._writer._last._thread.join()
        return size

    run, done = Run(), threading.Event()
    assert deferred("usual") == ALL
    assert deferred("no optimizer's step", steps=0) == 0
    assert deferred("notice", reason="preemption") == 0
    (actor := threading.Thread(target=done.wait, name="an actor")).start()
    try:
        assert deferred("another thread") == 0
    finally:
        done.set()
        actor.join()
    with monkeypatch.context() as patch:
        patch.setattr(host_memory, "has_room", lambda *_: False)
        assert deferred("no memory") == 0
    with monkeypatch.context() as patch:
        patch.setattr(snapshot.torch.cuda, "is_initialized", lambda: True)
        assert not snapshot._may_defer([])
    assert deferred("usual again") == ALL


def edit_under_fsdp(folder):
    snapshot._SMALLEST_DEFERRED = MATRIX // 2
    calm, run = Run(fully_shard), Run(fully_shard)
    expected = run.values()
    with held_save(run, checkpoint := checkpoint_at(folder)) as deferred:
        for each in run, calm:
            each.weight.data.clamp_(-0.01, 0.01)
            each.moment.zero_()
            each.step()
    torch.distributed.barrier()
    assert same(run.values(), calm.values())
    assert same(saved_values(checkpoint, fully_shard), expected)
    return deferred


def test_under_fsdp_the_optimizers_state_is_deferred(tmp_path):
    assert run_ranks(2, edit_under_fsdp, tmp_path) == [2 * MATRIX] * 2


@pytest.mark.slow
def test_an_edit_by_a_compiled_kernel_does_not_reach_the_checkpoint(tmp_path):
    run, clip = Run(), torch.compile(lambda data: data.mul_(2).clamp_(-0.01, 0.01))
    clip(run.weight.data)
    expected = run.values()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "_is_harmless", lambda _: True)  # the compiler's own threads
        with held_save(run, checkpoint := checkpoint_at(tmp_path)) as deferred:
            clip(run.weight.data)
    assert deferred == ALL
    assert same(saved_values(checkpoint), expected)
