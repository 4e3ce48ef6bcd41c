"""Wrapper subclasses and the newer dtypes are restored, or else refused before they are needed."""

import enum

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from laststep.torch import State
from laststep_cli.export import export_model
from tests.pytorch.ranks import checkpoint_at, run_ranks


class Scaled(torch.Tensor):
    """Stands for `codes * scale`. Like many such classes, it implements almost no operator."""

    def __new__(cls, codes, scale, context):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, context):
        self.codes, self.scale, self.context = codes, scale, context

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.context

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["codes"], inner["scale"], context)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function in (torch.ops.aten.detach.default, torch.ops.aten.view.default), function
        return Scaled(args[0].codes, args[0].scale, args[0].context)


class Rounding(enum.Enum):
    NEAREST = 1


def scaled(value, context=("bits", 8), rows=4):
    codes = torch.full([rows, 3], value, dtype=torch.int8)
    return Scaled(codes, torch.full([rows], value / 2), context)


def content(tensor):
    return type(tensor), tensor.codes.tolist(), tensor.scale.tolist(), tensor.context


def holding(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


def save(folder, **items):
    State(**items).save(checkpoint_at(folder)).result()
    return checkpoint_at(folder)


@pytest.mark.parametrize("contexts", [(["bits", 8], ["bits", 4]), (Rounding.NEAREST,) * 2])
def test_a_parameter_is_filled_in_place(tmp_path, contexts):
    saved, model = holding(scaled(7, contexts[0])), holding(scaled(1, contexts[1]))
    weight, codes = model.weight, model.weight.codes

    State(model=model).load(save(tmp_path, model=saved))

    assert (model.weight is weight, weight.codes is codes) == (True, True)
    assert content(weight) == content(saved.weight)


def optimizer_with(moment=None):
    optimizer = torch.optim.Adam([parameter := nn.Parameter(torch.zeros(4, 3))])
    if moment is not None:
        optimizer.state[parameter] = {"step": torch.tensor(1.0), "moment": moment}
    return optimizer, parameter


def test_an_optimizers_state_is_built_or_filled(tmp_path):
    checkpoint = save(tmp_path, optimizer=optimizer_with(scaled(7))[0])

    for present in None, scaled(1):
        optimizer, parameter = optimizer_with(present)
        State(optimizer=optimizer).load(checkpoint)
        assert content(moment := optimizer.state[parameter]["moment"]) == content(scaled(7))
        assert present is None or moment is present


def test_state_that_no_load_could_build_is_refused():
    with pytest.raises(TypeError, match="optimizer/0/moment is of a tensor subclass that cannot"):
        State(optimizer=optimizer_with(scaled(7, Rounding.NEAREST))[0])


def test_a_plain_weight_in_place_of_a_quantized_one_is_refused(tmp_path):
    checkpoint = save(tmp_path, model=holding(scaled(7)))

    with pytest.raises(
        ValueError, match=r"as tests.Scaled in the checkpoint, float32 \[4, 3\] now"
    ):
        State(model=holding(torch.zeros(4, 3))).load(checkpoint)


def sharded_model(value):
    size = torch.distributed.get_world_size()
    local = scaled(value + torch.distributed.get_rank(), rows=4 // size)
    return holding(DTensor.from_local(local, init_device_mesh("cpu", [size]), [Shard(0)]))


def save_shards(folder):
    saved, model = sharded_model(7), sharded_model(1)
    checkpoint = save(folder, model=saved)
    State(model=model).load(checkpoint)
    assert content(model.weight._local_tensor) == content(saved.weight._local_tensor)


def load_shards_of_two(folder):
    with pytest.raises(ValueError, match="Go back to that size"):
        State(model=sharded_model(1)).load(checkpoint_at(folder, writers=2))


@pytest.mark.slow
def test_quantized_shards_load_only_at_their_size(tmp_path):
    run_ranks(2, save_shards, tmp_path)
    run_ranks(1, load_shards_of_two, tmp_path)
    with pytest.raises(ValueError, match="only that class can join them"):
        export_model(tmp_path, tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
)
def test_a_newer_dtype_is_restored_and_exported(tmp_path, name):
    def build(codes):
        module = holding(codes.view(getattr(torch, name)))
        module.register_buffer("transposed", codes.clone().view(getattr(torch, name)).T)
        return module

    codes = torch.arange(12, dtype=torch.uint8).view(4, 3)
    model = build(torch.zeros_like(codes))

    State(model=model).load(save(tmp_path, model=build(codes)))
    export_model(tmp_path, tmp_path / "model.safetensors")

    for found in model.state_dict(), load_file(tmp_path / "model.safetensors"):
        assert found["weight"].dtype == getattr(torch, name)
        assert torch.equal(found["weight"].view(torch.uint8), codes)
        assert torch.equal(found["transposed"].view(torch.uint8), codes.T)


class WritesMoreThanItReads(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = torch.ones(1)


def test_a_module_that_cannot_load_its_own_state_is_refused_at_join():
    with pytest.raises(TypeError, match=r"cannot load its own state_dict.*\['scale'\]"):
        State(model=WritesMoreThanItReads(1, 1)).on_join()


class SavesOnlyItsBias(nn.Linear):
    def state_dict(self, **options):
        return {"bias": super().state_dict(**options)["bias"]}


def test_a_state_dict_may_leave_weights_out(tmp_path):
    saved, model = SavesOnlyItsBias(2, 2), SavesOnlyItsBias(2, 2)

    State(model=model).load(save(tmp_path, model=saved))

    assert torch.equal(model.bias, saved.bias)
