"""A save is marked if trained weights or an optimizer's state hold NaN or infinity."""

import gc
import math

import pytest
import torch
from torch import nn

from laststep._saving import reported_loss
from laststep._telemetry.metrics import Metrics
from laststep.torch import State
from laststep.torch._checkpoint.finite import not_finite
from tests.pytorch.ranks import checkpoint_at, run_ranks

both_ways = pytest.mark.parametrize("blocking", [False, True], ids=["background", "blocking"])


def joined(**items):
    state = State(**items)
    state.on_join()
    return state


def marks(state, folder, blocking=False):
    checkpoint = checkpoint_at(folder, blocking=blocking)
    state.save(checkpoint).result()
    return checkpoint.not_finite


def step(model, optimizer):
    model(torch.ones(2, 3)).sum().backward()
    optimizer.step()


@both_ways
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_bad_element_of_a_weight_or_a_moment_is_named(tmp_path, blocking, value):
    model = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    state = joined(model=model, optimizer=optimizer)
    step(model, optimizer)
    assert marks(state, tmp_path / "good", blocking) == []
    optimizer.state[model.bias]["exp_avg_sq"][1] = value
    assert marks(state, tmp_path / "moment", blocking) == ["optimizer/model/bias/exp_avg_sq"]
    model.weight.data[1, 2] = value
    assert marks(state, tmp_path / "weight", blocking) == ["model/weight"]


def test_a_background_save_is_judged_by_what_it_has_copied(tmp_path):
    model = nn.Linear(3, 2)
    checkpoint = checkpoint_at(tmp_path)
    written = joined(model=model).save(checkpoint)
    model.weight.data.fill_(math.nan)
    written.result()
    assert checkpoint.not_finite == []


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e5m2", "complex64"])
def test_every_type_and_stride_is_read_and_large_values_do_not_overflow(dtype):
    good = torch.full((70, 9), 50_000.0)
    bad = good.clone()
    bad[33, 4] = -math.inf
    good, bad = (each.to(getattr(torch, dtype)) for each in (good, bad))
    assert not_finite([good, bad, bad.T, bad[::2], bad[:0]]) == [
        set(),
        {"-inf"},
        {"-inf"},
        set(),
        set(),
    ]


def with_infinities():
    model = nn.Sequential(nn.Linear(3, 2))
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model.frozen = nn.Parameter(torch.zeros(2), requires_grad=False)
    model.unused = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam(model.parameters())
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    best = torch.full((2,), math.inf)
    return model, optimizer, joined(model=model, optimizer=optimizer, plateau=plateau, best=best)


def test_what_is_infinite_on_purpose_is_no_alarm_in_any_attempt(tmp_path):
    model, optimizer, state = with_infinities()
    model[0].bias.data[0] = -math.inf  # as from pretrained weights, which a resume does not load
    state.on_loop_start()
    model.frozen.data.fill_(math.inf)
    model.unused.data.fill_(math.nan)
    step(model, optimizer)
    assert marks(state, tmp_path / "first") == []

    model, optimizer, state = with_infinities()
    state.load(checkpoint_at(tmp_path / "first"))
    state.on_loop_start()
    assert marks(state, tmp_path / "resumed") == []
    model[0].bias.data[1] = math.nan
    assert marks(state, tmp_path / "diverged") == ["model/0.bias"]


def test_a_resume_from_a_marked_checkpoint_does_not_excuse_it(tmp_path):
    model = nn.Linear(3, 2)
    state = joined(model=model)
    model.bias.data.fill_(math.nan)
    assert marks(state, tmp_path / "first") == ["model/bias"]
    model = nn.Linear(3, 2)
    model.bias.data.fill_(math.nan)  # as `to_empty` may leave it
    state = joined(model=model)
    state.load(checkpoint_at(tmp_path / "first"))
    state.on_loop_start()
    assert marks(state, tmp_path / "second") == ["model/bias"]


def marks_by_loss(folder, *losses):
    metrics, checkpoint = Metrics(), checkpoint_at(folder)
    for loss in losses:
        metrics.update({"train/loss": loss})
    reported_loss.check(object(), metrics, checkpoint)
    return checkpoint.not_finite


def test_an_overflow_that_a_grad_scaler_skips_is_no_alarm(tmp_path):
    gc.collect()  # the optimizers of other tests
    model, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())
    state = joined(model=model, optimizer=optimizer, scaler=scaler)
    for factor in (1, math.nan):
        loss = model(torch.ones(3)).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.weight.grad.isnan().all()
    assert marks(state, tmp_path) == marks_by_loss(tmp_path, loss) == []
    optimizer.step()
    assert marks_by_loss(tmp_path, loss) == ["a parameter of group 0"]


def _one_bad_shard(folder):
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(3, 2)
    fully_shard(model)
    state = joined(model=model)
    is_last = torch.distributed.get_rank() == 1
    if is_last:
        model.weight._local_tensor.data[0, 0] = math.nan
    assert marks(state, folder) == ["model/weight"] * is_last


def test_each_rank_checks_its_own_shard(tmp_path):
    run_ranks(2, _one_bad_shard, tmp_path)
