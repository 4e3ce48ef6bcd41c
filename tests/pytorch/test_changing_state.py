"""What a loop changes in a module, an optimizer or a scheduler survives a resume."""

import collections
import copy
import enum
import random
import time
import types
import weakref

import numpy
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import laststep
from laststep.torch import State
from tests.pytorch.attempts import Attempts
from tests.pytorch.ranks import checkpoint_at, same


class Statistics:
    def __init__(self):
        self.total, self.recent = 0.0, []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.0)
        self.activation = torch.tanh
        self.scale, self.hidden, self.statistics = 1.0, None, Statistics()
        self.settings = types.SimpleNamespace(shift=0.0)
        self.noise = [numpy.random.default_rng(0), random.Random(0), torch.Generator()]
        self.teacher = [nn.Linear(4, 1)]
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("centre", None)
        self.register_buffer("queue", torch.zeros(0))

    def forward(self, x):
        x = self.dropout(self.activation(self.norm(self.body(x))))
        x = x + sum(each.mean() for each in (self.hidden, self.centre) if each is not None)
        offset = self.settings.shift + self.statistics.total + sum(self.statistics.recent)
        offset += self.calls + self.queue.sum() + getattr(self, "late", 0)
        return self.scale * self.head(x) + offset / 10 + self.teacher[0](x).detach()


class Lookahead(torch.optim.Optimizer):
    """Keeps a count and an optimizer where `state_dict` does not look."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.inner, self.count = torch.optim.Adam(self.param_groups), 0

    def step(self):
        self.count += 1
        for _ in range(1 + (self.count % 4 == 0)):
            self.inner.step()


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, after):
        self.after, self.shape = after, lambda fraction: fraction**2
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * self.shape((self.last_epoch + 1) / 3) for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


def once(change):
    return lambda net, optimizer, step: step == 2 and change(net, optimizer)


def add_group(net, optimizer):
    net.body.requires_grad_(True)
    optimizer.add_param_group({"params": net.body.parameters(), "lr": 0.003})


def draw(net, _, step):
    first, second, third = net.noise
    net.settings.shift = first.random() + second.random() + torch.rand((), generator=third).item()


HABITS = {
    "unfreeze": once(lambda net, _: net.body.requires_grad_(True)),
    "freeze": once(lambda net, _: net.head.requires_grad_(False)),
    "added group": once(add_group),
    "frozen statistics": once(lambda net, _: net.norm.eval()),
    "dropout rate": once(lambda net, _: setattr(net.dropout, "p", 0.5)),
    "new attribute": once(lambda net, _: setattr(net, "late", 3)),
    "late buffer": once(lambda net, _: setattr(net, "centre", torch.randn(4))),
    "counter": lambda net, _, step: setattr(net, "scale", net.scale * 0.9),
    "unlisted buffer": lambda net, _, step: net.calls.data.add_(1),
    "growing buffer": lambda net, _, step: setattr(
        net, "queue", torch.cat([net.queue, torch.rand(1)])
    ),
    "hidden state": lambda net, _, step: setattr(
        net, "hidden", net.body.weight.sum(0).detach() if step % 3 == 0 else net.hidden
    ),
    "helper object": lambda net, _, step: net.statistics.recent.append(step / 10),
    "own generators": draw,
    "unregistered module": lambda net, _, step: net.teacher[0].weight.data.lerp_(
        net.head.weight.data, 0.3
    ),
    "inner optimizer": lambda *_: None,
    "nested scheduler": lambda *_: None,
    "accumulation": lambda *_: None,
    "gradients never zeroed": lambda *_: None,
}


def script(join, habit):
    torch.manual_seed(0)
    net = Net()
    net.body.requires_grad_(habit not in ("unfreeze", "added group"))
    kind = Lookahead if habit == "inner optimizer" else torch.optim.AdamW
    optimizer = kind((net.head if habit == "added group" else net).parameters(), lr=0.03)
    schedulers = []
    if habit == "nested scheduler":
        schedulers = [WarmUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9))]
    job = join(State(model=net, optimizer=optimizer, schedulers=schedulers))
    validation = torch.randperm(9)
    for step in job.steps(10):
        HABITS.get(habit, lambda *_: None)(net, optimizer, step)
        (net(torch.randn(5, 4)) - 1).square().mean().backward()
        if habit != "accumulation" or step % 4 == 3:
            optimizer.step()
            if habit != "gradients never zeroed":
                optimizer.zero_grad()
        for each in schedulers:
            each.step()
    return [each.detach() for each in net.parameters()], validation


@pytest.mark.parametrize("habit", HABITS)
def test_a_resume_keeps_what_the_loop_changed(tmp_path, habit):
    calm = script(laststep.join, habit)
    assert not same(calm, script(laststep.join, "none")), "the habit has no effect"
    attempts = Attempts(tmp_path)
    assert same(calm, attempts.finish(script, habit, preempt_at=(2, 5, 6)))
    assert (attempts.edits, attempts.differences) == ([], [])


def test_gradients_that_an_optimizer_has_applied_are_not_saved(tmp_path):
    net = nn.Linear(300, 300)
    optimizer = torch.optim.SGD(net.parameters())
    state = State(model=net, optimizer=optimizer)
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.ones(300)).sum().backward()
        optimizer.step()
    state.save(checkpoint_at(tmp_path)).result()
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 1.2 * net.weight.nbytes


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda net: setattr(net, "activation", torch.relu),
            "activation was <relu>, and is <tanh>",
        ),
        (lambda net: setattr(net, "dropout", nn.Identity()), "dropout was <Identity>"),
        (lambda net: net.head.register_forward_hook(lambda *_: None), "head.forward hooks was"),
    ],
    ids=["function", "submodule", "hook"],
)
def test_a_change_that_cannot_be_restored_is_reported(tmp_path, change, named):
    def changing(join):
        job = join(State(model=(net := Net())))
        for step in job.steps(6):
            if step == 2:
                change(net)

    attempts = Attempts(tmp_path)
    attempts.finish(changing, preempt_at=[4])
    [difference] = attempts.differences
    assert (difference.item, difference.step) == ("model", 4)
    assert named in difference.message


def test_an_object_that_each_start_makes_on_first_use_is_made_again(tmp_path):
    def lazy(join):
        net = Net()
        net.ready = False
        for _ in join(State(model=net)).steps(4):
            if not net.ready:
                net.ready, net.compiled = True, lambda x: x
            net.scale += net.compiled(1)
        return net.scale

    attempts = Attempts(tmp_path)
    assert (attempts.finish(lazy, preempt_at=[2]), attempts.differences) == (5, [])


class Forgetful:
    def __init__(self):
        self.shadow, self.updates = torch.zeros(2), 0

    def state_dict(self):
        return {"shadow": self.shadow.clone()}

    def load_state_dict(self, state):
        pass


def test_an_object_is_restored_whole_though_its_own_methods_are_not(tmp_path):
    def averaging(join):
        average = Forgetful()
        for _ in join(State(average=average)).steps(5):
            average.updates += 1
            average.shadow += average.updates
        return average.shadow.tolist()

    assert Attempts(tmp_path).finish(averaging, preempt_at=[3]) == [15, 15]


def test_a_load_that_drops_what_it_is_given_is_reported(tmp_path):
    def averaging(join):
        shadow = torch.zeros(2)
        average = types.SimpleNamespace(
            state_dict=lambda: {"shadow": shadow.clone()}, load_state_dict=lambda state: None
        )
        for _ in join(State(average=average)).steps(5):
            shadow += 1

    attempts = Attempts(tmp_path)
    attempts.finish(averaging, preempt_at=[3])
    assert [(each.item, each.step) for each in attempts.differences] == [("average", 3)]


def test_a_random_constant_of_an_unseeded_script_stays_what_it_was(tmp_path):
    drawn = []

    def unseeded(join):
        net = nn.Linear(1, 1)
        net.projection = torch.randn(9)
        job = join(State(model=net))
        drawn.append(net.projection.clone())
        for _ in job.steps(3):
            pass

    Attempts(tmp_path).finish(unseeded, preempt_at=[1, 2])
    assert same(drawn, [drawn[0]] * 3)


def test_loading_the_best_weights_keeps_the_mode_and_the_groups_added_since(tmp_path):
    net = Net()
    optimizer = torch.optim.AdamW(net.head.parameters())
    state = State(model=net, optimizer=optimizer)
    for step in laststep.join(state).steps(2):
        if step == 0:
            state.save(checkpoint_at(tmp_path)).result()
            best = copy.deepcopy(net.state_dict())
            add_group(net, optimizer)
        net(torch.randn(3, 4)).sum().backward()
        optimizer.step()
    net.eval()
    state.load(checkpoint_at(tmp_path))
    assert same(best, net.state_dict())
    assert (net.training, len(optimizer.param_groups)) == (False, 2)


def test_an_added_group_with_a_rate_of_its_own_does_not_share_the_first_ones_tensor(tmp_path):
    def two_rates(join):
        net, rate = Net(), torch.tensor(0.5)
        optimizer = torch.optim.SGD(net.head.parameters(), lr=rate)
        for step in join(State(model=net, optimizer=optimizer)).steps(4):
            if step == 1:
                optimizer.add_param_group({"params": net.body.parameters(), "lr": 0.125})
                optimizer.add_param_group({"params": net.norm.parameters()})
            rate.fill_(step)
        return [float(group["lr"]) for group in optimizer.param_groups]

    assert Attempts(tmp_path).finish(two_rates, preempt_at=[2, 3]) == [3, 0.125, 3]


def test_a_save_before_the_loop_does_not_move_the_draws_that_came_before_it(tmp_path):
    def saving_first(join):
        torch.manual_seed(0)
        job = join(state := State())
        split = torch.rand(3)
        if job.checkpoint is None:
            state.save(checkpoint_at(tmp_path / "0")).result()
        return split, [torch.rand(1) for _ in job.steps(2)]

    assert same(saving_first(laststep.join), Attempts(tmp_path, 0).run(saving_first))


class OwnFormat(torch.optim.AdamW):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(torch.optim.AdamW, torch.float32), (torch.optim.NAdam, torch.bfloat16), (OwnFormat, None)],
)
def test_a_load_fills_the_tensors_and_groups_that_the_optimizer_has(tmp_path, kind, dtype):
    def build(steps):
        net, rate = nn.Linear(3, 3, dtype=dtype), torch.tensor(0.1 * steps)
        optimizer = kind(net.parameters(), lr=rate)
        for _ in range(steps):
            net(torch.randn(3, dtype=dtype)).sum().backward()
            optimizer.step()
        return net, optimizer

    def parts(optimizer):
        [group] = optimizer.param_groups
        return [
            group["lr"],
            *(each for state in optimizer.state.values() for each in state.values()),
        ]

    net, saved = build(3)
    State(model=net, optimizer=saved).save(checkpoint_at(tmp_path)).result()
    net, optimizer = build(1)
    group, held = optimizer.param_groups[0], parts(optimizer)
    addresses = [each.data_ptr() for each in held]
    with torch.profiler.profile(profile_memory=True) as profile:
        State(model=net, optimizer=optimizer).load(checkpoint_at(tmp_path))
    assert optimizer.param_groups[0] is group
    assert [each.data_ptr() for each in parts(optimizer)] == addresses
    assert same(held, parts(saved))
    allocated = [each.cpu_memory_usage for each in profile.events()]
    assert allocated and net.weight.nbytes not in allocated, "a second copy of a moment"


def outcomes(folder, script, *args):
    """Returns whether two resumes end as an undisturbed run does, and all that they reported."""
    attempts = Attempts(folder)
    resumed = attempts.finish(script, *args, preempt_at=[2, 3])
    return same(script(laststep.join, *args), resumed), attempts.edits + attempts.differences


@pytest.mark.parametrize("zeros", [numpy.zeros, torch.zeros, lambda count: [0.0] * count])
def test_a_write_to_a_few_elements_of_a_large_attribute_is_restored(tmp_path, zeros):
    def counting(join):
        net = nn.Linear(1, 1)
        net.seen = zeros(100_000)
        seen = net.seen.data if torch.is_tensor(net.seen) else net.seen
        for step in join(State(model=net)).steps(4):
            seen[2 * step + 1] += 1
        return [float(each) for each in net.seen[:8]]

    assert outcomes(tmp_path, counting) == (True, [])


def test_a_tensor_that_a_module_shares_with_another_item_comes_back_in_both(tmp_path):
    def recurrent(join):
        net, progress = nn.Linear(1, 1), {}
        net.hidden = None
        for _ in join(State(model=net, progress=progress)).steps(4):
            progress["hidden"] = net.hidden = (
                torch.ones(2) if net.hidden is None else net.hidden + 1
            )
        return net.hidden, progress

    assert outcomes(tmp_path, recurrent) == (True, [])


def test_a_list_of_weights_that_is_made_on_first_use_refers_to_the_weights(tmp_path):
    def decaying(join):
        torch.manual_seed(0)
        net = nn.Linear(1, 1)
        net.decayed = None
        for _ in join(State(model=net)).steps(4):
            net.decayed = net.decayed or [each.data for each in net.parameters()]
            torch._foreach_mul_(net.decayed, 0.5)
        return net.state_dict()

    assert outcomes(tmp_path, decaying) == (True, [])


@pytest.mark.parametrize(("name", "unset"), [("length", None), ("cached_length", 0)])
def test_an_object_that_is_cached_for_a_length_is_made_again(tmp_path, name, unset):
    def masking(join):
        net, total = nn.Linear(1, 1), {"sum": 0}
        net.mask = None
        setattr(net, name, unset)
        for _ in join(State(model=net, total=total)).steps(4):
            if getattr(net, name) != 3:
                net.mask = range(3)
                setattr(net, name, 3)
            total["sum"] += sum(net.mask or ())
        return total

    assert outcomes(tmp_path, masking) == (True, [])


def test_hooks_that_a_model_installs_in_its_layers_on_first_use_are_installed_again(tmp_path):
    def capturing(join):
        net, captured = nn.Sequential(nn.Identity()), []
        for step in join(State(model=net, captured=captured)).steps(4):
            if not getattr(net, "_installed", False):
                net._installed = True
                net[0].register_forward_hook(lambda _, __, output: captured.append(output))
            net(step)
        return captured

    assert outcomes(tmp_path, capturing) == (True, [])


def test_a_nested_defaultdict_takes_new_keys_after_a_resume(tmp_path):
    def counting(join):
        net = nn.Linear(1, 1)
        net.counts = collections.defaultdict(lambda: collections.defaultdict(int))
        for step in join(State(model=net)).steps(4):
            net.counts["train"][step] += 1
        return net.counts

    assert outcomes(tmp_path, counting) == (True, [])


def test_a_timer_keeps_the_clock_of_its_own_process(tmp_path):
    def timed(join):
        net = nn.Linear(1, 1)
        net.began, net.last = clocks = time.time(), time.perf_counter()
        job = join(State(model=net))
        is_kept = (net.began, net.last) == clocks
        for _ in job.steps(4):
            net.last = time.perf_counter()
        return is_kept

    assert outcomes(tmp_path, timed) == (True, [])


class Closed(collections.UserDict):
    def __getitem__(self, key):
        raise OSError("the file is closed")


def test_attributes_that_cannot_be_read_do_not_fail_a_save(tmp_path):
    def odd(join):
        net, parent = nn.Linear(1, 1), Statistics()
        net.tree, net.file, net.parent = {}, Closed(a=1), weakref.proxy(parent)
        net.tree["parent"] = net.tree
        whole = torch.ones(8)
        net._freed = whole[4:]
        whole.untyped_storage().resize_(0)
        del parent
        for _ in join(State(model=net)).steps(4):
            torch.vmap(lambda x: setattr(net, "_activation", x) or x)(torch.ones(2, 2))

    assert outcomes(tmp_path, odd) == (True, [])


def test_a_long_list_is_stored_once(tmp_path):
    state = State(losses=(losses := [0.5] * 20_000))
    laststep.join(state)
    state.save(checkpoint_at(tmp_path)).result()
    assert next(tmp_path.glob("*/state.json")).stat().st_size < 2 * len(str(losses))


class Phase(enum.Enum):
    WARM_UP = 1
    MAIN = 2


def test_a_switch_is_restored_beside_an_object_that_each_step_makes(tmp_path):
    def switching(join):
        net = nn.Linear(1, 1)
        net.use_prior, net.best, net.phase = False, None, Phase.WARM_UP
        for step in join(State(model=net)).steps(4):
            net.posterior = torch.distributions.Normal(0.0, 1.0)
            if step == 1:
                net.use_prior, net.best, net.phase = True, 0.5, Phase.MAIN
        return net.use_prior, net.best, net.phase

    assert outcomes(tmp_path, switching) == (True, [])
