"""Ranks that hold parts of one model share a batch, and a resize keeps each part in its place."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import laststep
from laststep.torch import Loader, State
from tests.pytorch.ranks import checkpoint_at, run_ranks


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def layer(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(4, 4)


def tensor_parallel(mesh, tp="tp", dp="dp"):
    model = parallelize_module(layer(), mesh[tp], ColwiseParallel())
    return fully_shard(model, mesh=mesh[dp])


def experts_on(mesh):
    weights = distribute_tensor(torch.arange(8.0).view(4, 2), mesh, [Shard(0)])
    return nn.ParameterDict({"experts": nn.Parameter(weights)})


def pairs():
    """This rank's group of two neighbours, with no mesh."""
    return dist.new_subgroups(2)[0]


def unnamed_pipeline():
    stage = PipelineStage(model := layer(dist.get_rank()), dist.get_rank(), 4, torch.device("cpu"))
    return {"model": model}, {}, stage


def context_parallel():
    mesh = mesh_of(dp=2, cp=2)
    return {"model": fully_shard(layer(), mesh=mesh._flatten("dp_cp"))}, {}


def expert_parallel():
    mesh = mesh_of(dp=2, ep=2)
    return {"model": DistributedDataParallel(layer()), "experts": experts_on(mesh["ep"])}, {}


def pipeline():
    mesh = mesh_of(pp=2, dp=2)
    return (
        {"model": DistributedDataParallel(layer(), process_group=mesh["dp"].get_group())},
        {},
        mesh,
    )


ALL, BY_PAIRS, ACROSS_PAIRS, ONE = [0, 1, 2, 3], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]
SCRIPTS = {
    # Each gives the State's items, the Loader's keywords, and whatever else the script holds.
    "ddp": (lambda: ({"model": DistributedDataParallel(layer())}, {}), ALL),
    "own all-reduce": (lambda: ({"model": layer()}, {}), ALL),
    "hsdp": (lambda: ({"model": fully_shard(layer(), mesh=mesh_of(a=2, b=2))}, {}), ALL),
    "dp, tp": (lambda: ({"model": tensor_parallel(mesh_of(dp=2, tp=2))}, {}), BY_PAIRS),
    "any names": (lambda: ({"model": tensor_parallel(mesh_of(x=2, y=2), "y", "x")}, {}), BY_PAIRS),
    "tp alone": (
        lambda: ({"model": parallelize_module(layer(), mesh_of(tp=4), ColwiseParallel())}, {}),
        ONE,
    ),
    "pipeline": (pipeline, ACROSS_PAIRS),
    "pipeline with no mesh": (unnamed_pipeline, ONE),
    "context": (context_parallel, BY_PAIRS),
    "experts": (expert_parallel, ALL),
    "mesh for the Loader": (lambda: ({}, {"mesh": mesh_of(data=2, model=2)}), BY_PAIRS),
    "mesh for the State": (lambda: ({"mesh": mesh_of(pp=2, dp=2)}, {}), ACROSS_PAIRS),
    "slice for the Loader": (lambda: ({}, {"data_parallel": mesh_of(a=2, b=2)["a"]}), BY_PAIRS),
    "group for the State": (lambda: ({"data_parallel": pairs()}, {}), ACROSS_PAIRS),
}


def first_samples(name):
    items, keywords, *_held = SCRIPTS[name][0]()
    loader, validation = Loader(range(8), 1, **keywords), Loader(range(8), 1)
    laststep.join(State(**items, data=loader))
    return int(next(iter(loader))), int(next(iter(validation))), len(loader)


@pytest.mark.parametrize("name", SCRIPTS)
def test_only_data_parallel_ranks_get_different_samples(name):
    expected = SCRIPTS[name][1]
    assert run_ranks(4, first_samples, name) == [(n, n, 8 // len(set(expected))) for n in expected]


UNCLEAR = {
    "ddp in groups": (
        lambda: {"model": DistributedDataParallel(layer(), process_group=pairs())},
        "DDP's group cover only some ranks",
    ),
    "unnamed mesh": (
        lambda: {"model": experts_on(init_device_mesh("cpu", (4,)))},
        "nothing says whether the ranks of an unnamed mesh dimension share a batch",
    ),
    "experts alone": (lambda: {"model": experts_on(mesh_of(ep=4))}, "the ranks of ep share"),
    "hand-made stages": (lambda: {"model": layer(dist.get_rank())}, "hold different parameters"),
    "a mesh beside ddp": (
        lambda: {"model": DistributedDataParallel(layer()), "": mesh_of(dp=2, cp=2)},
        "averaged across the dimension 'cp'",
    ),
}


def refusal_then_remedy(name):
    items = UNCLEAR[name][0]()
    _held = items.pop("", None)
    with pytest.raises(laststep.UsageError, match=f"{UNCLEAR[name][1]}.*data_parallel="):
        laststep.join(State(**items, data=Loader(range(8), 1)))
    laststep.join(State(**items))  # with no Loader, it does not matter
    loader = Loader(range(8), 1, data_parallel=dist.group.WORLD)
    laststep.join(State(**items, data=loader))
    return int(next(iter(loader)))


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_layout_that_cannot_be_derived_is_refused_until_it_is_named(name):
    assert run_ranks(4, refusal_then_remedy, name) == ALL


def length_too_early():
    loader = Loader(range(8), 1)
    assert len(loader) == 2
    model = tensor_parallel(mesh_of(x=2, y=2), "y", "x")
    with pytest.raises(laststep.UsageError, match="one of 4 data-parallel ranks before"):
        laststep.join(State(model=model, data=loader))


def test_a_length_that_was_taken_for_the_wrong_ranks_is_refused():
    run_ranks(4, length_too_early)


def stages(folder, sizes, writers=None, wrap="ddp"):
    """Each stage calls its weights the same. Returns the stage, and what this rank holds."""
    mesh = mesh_of(**sizes)
    stage = mesh["pp"].get_local_rank() if "pp" in sizes else 0
    part = nn.Linear(2, 2)
    nn.init.constant_(part.weight, -1 if writers else stage)
    nn.init.zeros_(part.bias)
    if wrap == "fsdp":
        model = fully_shard(part, mesh=mesh["dp"])
    else:
        model = DistributedDataParallel(part, process_group=mesh["dp"].get_group())
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    origin = {"rank": dist.get_rank()}
    state = State(model=model, optimizer=optimizer, origin=origin)
    if writers:
        state.load(checkpoint_at(folder, writers=writers))
    else:
        model(torch.full((2,), stage + 5.0)).sum().backward()
        optimizer.step()
        state.save(checkpoint_at(folder)).result()
    tensors = part.weight, optimizer.state[part.weight]["momentum_buffer"]
    whole = [each.full_tensor() if wrap == "fsdp" else each for each in tensors]
    return stage, *(each.unique().item() for each in whole), origin["rank"]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_each_stage_gets_its_own_weights_at_another_data_parallel_size(tmp_path, wrap):
    run_ranks(4, stages, tmp_path, {"pp": 2, "dp": 2}, wrap=wrap)
    for sizes, origins in [
        ({"pp": 2, "dp": 1}, [0, 2]),
        ({"pp": 2, "dp": 3}, [0, 1, 0, 2, 3, 2]),
        ({"dp": 2, "pp": 2}, [0, 2, 1, 3]),
    ]:
        loaded = run_ranks(len(origins), stages, tmp_path, sizes, 4, wrap)
        assert loaded == [(n // 2, n // 2, n // 2 + 5, n) for n in origins]
    with pytest.raises(
        AssertionError, match=r"ValueError: .* ranks 1 and 2 differ in model/weight"
    ):
        run_ranks(2, stages, tmp_path, {"dp": 2}, 4, wrap)


def placed_by_hand(folder, holder, writers=None):
    own = torch.full((2, 2), float(dist.get_rank()))
    model = nn.Module()
    if holder == "buffer":
        model.register_buffer("table", own)
    elif holder != "tensor":
        model.expert = nn.Parameter(own, requires_grad=holder == "parameter")
    state = State(model=own.requires_grad_() if holder == "tensor" else model)
    if not writers:
        return state.save(checkpoint_at(folder)).result()
    with pytest.raises(ValueError, match=r"tied to its \d ranks.*Go back to that size"):
        state.load(checkpoint_at(folder, writers=writers))
    return own.unique().item()


@pytest.mark.parametrize(
    ("holder", "before", "after"),
    [
        ("parameter", 2, 3),
        ("parameter", 1, 2),
        ("frozen", 2, 1),
        ("buffer", 3, 2),
        ("tensor", 2, 1),
    ],
)
def test_another_size_is_refused_for_what_is_placed_by_hand(tmp_path, holder, before, after):
    run_ranks(before, placed_by_hand, tmp_path, holder)
    assert run_ranks(after, placed_by_hand, tmp_path, holder, before) == list(range(after))


def sharded_experts(folder, sizes, writers=None):
    experts = experts_on(mesh_of(**sizes)["ep"])
    state = State(model=DistributedDataParallel(layer()), experts=experts)
    if writers:
        state.load(checkpoint_at(folder, writers=writers))
    else:
        experts["experts"].data.mul_(2)
        state.save(checkpoint_at(folder)).result()
    return experts["experts"].to_local().flatten().tolist()


def test_experts_that_are_dtensors_are_resharded(tmp_path):
    run_ranks(4, sharded_experts, tmp_path, {"dp": 2, "ep": 2})
    loaded = run_ranks(4, sharded_experts, tmp_path, {"dp": 1, "ep": 4}, 4)
    assert loaded == [[4 * n, 4 * n + 2] for n in range(4)]
    assert run_ranks(2, sharded_experts, tmp_path, {"dp": 1, "ep": 2}, 4)[1] == [8, 10, 12, 14]


def average_on_rank_0(folder, writers=None):
    model = DistributedDataParallel(nn.Sequential(layer(), nn.BatchNorm1d(4)))
    optimizer, average = torch.optim.Adam(model.parameters()), layer().requires_grad_(False)
    state = State(model=model, optimizer=optimizer, average=average)
    job = laststep.join(state)
    if writers:
        state.load(checkpoint_at(folder, writers=writers))
    else:
        model(torch.randn(3, 4) + job.rank).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            average.bias.fill_(7)
        state.save(checkpoint_at(folder)).result()
    return average.bias[0].item()


def test_statistics_and_an_average_that_one_rank_keeps_allow_another_size(tmp_path):
    run_ranks(2, average_on_rank_0, tmp_path)
    assert run_ranks(3, average_on_rank_0, tmp_path, 2)[0] == 7


def unfrozen_under_ddp(folder, load):
    model = nn.Sequential(layer().requires_grad_(False), layer())
    state = State(model=DistributedDataParallel(model))
    laststep.join(state)
    if load:
        state.load(checkpoint_at(folder))
    else:
        # DDP does not reduce this layer's gradients, so it goes its own way on each rank.
        model[0].requires_grad_(True).weight.data.fill_(dist.get_rank())
        state.save(checkpoint_at(folder)).result()
    return model[0].weight.unique().tolist()


def test_a_layer_that_is_unfrozen_under_ddp_is_saved_by_each_rank(tmp_path):
    run_ranks(2, unfrozen_under_ddp, tmp_path, False)
    assert run_ranks(2, unfrozen_under_ddp, tmp_path, True) == [[0], [1]]
