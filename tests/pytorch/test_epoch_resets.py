"""The top of a loop over epochs runs again in a resumed epoch, and must not wipe what came back."""

import gc
import time
from unittest import mock

import pytest
import torch
from torch import nn

import laststep
from laststep.torch import Loader, State
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import same


def script(join, at_the_top=lambda *_: None):
    torch.manual_seed(0)
    net, loader = nn.Linear(2, 2), Loader(torch.randn(6, 2), 1)
    net.hidden, net.temperature = None, 1.0
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    progress, losses, total, history = {"sum": 0.0, "count": 0}, [], torch.zeros(()), []
    items = {"progress": progress, "losses": losses, "total": total, "history": history}
    job = join(State(model=net, optimizer=optimizer, data=loader, **items))
    for _ in range(loader.epoch, 2):
        progress.update(sum=0.0, worst=-float("inf"), began=time.time())
        losses.clear()
        total.zero_()
        net.hidden = None
        optimizer.zero_grad()
        at_the_top(net, optimizer, progress)
        for batch in loader:
            output = net(batch) + (0 if net.hidden is None else net.hidden)
            net.hidden = output.detach()
            (loss := output.square().mean()).backward()
            if job.step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            progress["sum"] += loss.item()
            progress["worst"] = max(progress["worst"], loss.item())
            losses.append(loss.item())
            total += loss.detach()
            job.advance()
        history.append((progress["sum"], progress["worst"], list(losses), total.item()))
    job.finish()
    return history, net.weight.detach()


def test_sums_lists_hidden_state_and_gradients_survive_the_top_of_the_epoch(tmp_path):
    attempts = Attempts(tmp_path)
    assert same(script(laststep.join), attempts.finish(script, preempt_at=[2, 6, 10]))
    assert attempts.differences == []


@pytest.mark.parametrize(
    ("path", "change"),
    [
        ("progress.count", lambda n, o, progress: progress.update(count=progress["count"] + 1)),
        ("model.temperature", lambda net, o, p: setattr(net, "temperature", net.temperature / 2)),
        ("optimizer.lr", lambda n, o, p: o.param_groups[0].update(lr=o.param_groups[0]["lr"] / 2)),
    ],
)
def test_any_other_change_that_is_made_twice_is_reported(tmp_path, path, change):
    attempts = Attempts(tmp_path)
    attempts.finish(script, change, preempt_at=[2])
    assert [(each.item, each.step) for each in attempts.differences] == [(path, 2)]


@pytest.mark.parametrize(
    "wrap", [iter, enumerate, lambda batches: zip(range(99), batches, strict=False)]
)
def test_an_endless_generator_does_not_have_the_whole_heap_searched_in_each_epoch(wrap):
    loader = Loader(range(2), 1)
    batches = wrap(batch for _ in range(99) for batch in loader)
    job = laststep.join(State(data=loader))
    gc.collect()  # which makes the generator and its wrapper old
    with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as get_objects:
        for _ in batches:
            job.advance()
            if job.step == 6:
                get_objects.reset_mock()
            if job.step == 40:
                break
    assert get_objects.call_args_list.count(mock.call()) == 0


def test_a_counter_around_an_endless_generator_is_restored_in_any_epoch(tmp_path):
    def numbered(join):
        loader, seen = Loader(range(2), 1), []
        batches = enumerate(batch for _ in range(99) for batch in loader)
        job = join(State(data=loader, seen=seen))
        gc.collect(1)
        for number, _ in batches:
            seen.append(number)
            job.advance()
            if job.step == 20:
                break
        return seen

    attempts = Attempts(tmp_path)
    assert attempts.finish(numbered, preempt_at=[9, 18]) == list(range(20))
    assert attempts.differences == []
