"""Who writes what, loading at another world size, and export."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from laststep.torch import Loader, State
from laststep_cli.export import export_model
from tests.pytorch.ranks import checkpoint_at, run_ranks, same

FIXTURE = Path(__file__).parents[1] / "fixtures/torch-v1"


def network(seed=0):
    """Sizes that ranks cannot share evenly, a tied weight, and a layer with a single row."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(12, 301), nn.Dropout(), nn.Linear(301, 12), nn.Linear(12, 301), nn.Linear(301, 1)
    )
    model[3].weight = model[0].weight
    return model


def parallel(layout, model):
    if layout == "ddp":
        return DistributedDataParallel(model)
    world_size = dist.get_world_size()
    if layout == "hybrid":
        mesh = init_device_mesh("cpu", (2, world_size // 2), mesh_dim_names=("copy", "shard"))
        return fully_shard(model, mesh=mesh)
    mesh = init_device_mesh("cpu", (world_size,))
    if layout == "columns":
        return fully_shard(
            model, mesh=mesh, shard_placement_fn=lambda p: Shard(int(p.shape[-1] == 12 < p.numel()))
        )
    return fully_shard(model, mesh=mesh)


def whole(tensors):
    return {
        key: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()
        for key, tensor in tensors.items()
    }


def run(folder, layout, writers=None):
    """Returns the whole training state at the checkpoint, and again two steps later."""
    bare = network(seed=writers or 0)
    model = parallel(layout, bare)
    # Fused, since each new operation on a DTensor takes a process long to plan.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    torch.manual_seed(dist.get_rank())
    state = State(model=model, optimizer=optimizer)

    def train():
        for _ in range(2):
            model(torch.randn(3, 12)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def snapshot():
        return whole(bare.state_dict()), [whole(optimizer.state[p]) for p in bare.parameters()]

    if writers:
        state.load(checkpoint_at(folder, writers=writers))
    else:
        train()
        state.save(checkpoint_at(folder)).result()
    before = snapshot()
    train()
    return before, snapshot(), torch.rand(()).item()


def run_layouts(folder, layouts, writers=None):
    return {(a, b): run(folder / a, b, writers) for a, b in layouts}


LAYOUTS = ["ddp", "rows", "columns", "hybrid"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, run_ranks(4, run_layouts, folder, [(each, each) for each in LAYOUTS])


def test_the_same_size_goes_on_bit_for_bit(saved):
    folder, calm = saved
    assert same(calm, run_ranks(4, run_layouts, folder, list(calm[0]), 4))


@pytest.mark.parametrize("world_size", [3, 6])
def test_any_layout_loads_into_any_other_at_another_size(saved, world_size):
    folder, calm = saved
    pairs = [("ddp", "ddp"), ("ddp", "rows"), ("rows", "columns"), ("columns", "rows")]
    pairs += [("hybrid", "ddp"), ("rows", "rows")]
    ranks = run_ranks(world_size, run_layouts, folder, pairs, 4)
    for source, target in pairs:
        assert all(same(calm[0][source, source][0], rank[source, target][0]) for rank in ranks)
        assert len({rank[source, target][2] for rank in ranks}) == world_size, "shared randomness"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_is_written_once_and_all_ranks_take_part(saved, layout):
    shares = [
        sum(
            tensor.nbytes
            for path in folder.glob("*.safetensors")
            for name, tensor in load_file(path).items()
            if not name.startswith("$random") and not name.endswith("/step")
        )
        for folder in (saved[0] / layout).iterdir()
    ]
    assert sum(shares) == 3 * sum(parameter.nbytes for parameter in network().parameters())
    assert max(shares) < sum(shares) / 4 * (2 if layout == "hybrid" else 1.15)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_gives_a_plain_model(saved, layout, tmp_path):
    export_model(saved[0] / layout, tmp_path / "model.safetensors")
    model = network(seed=9)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert same(whole(model.state_dict()), saved[1][0][layout, layout][0][0])


class Wrapper:
    def __init__(self, inner):
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict


def wrapped_optimizer(folder, writers=None):
    model = parallel("rows", network())
    optimizer = torch.optim.AdamW(model.parameters())
    state = State(model=model, optimizer=Wrapper(optimizer))
    if writers:
        state.load(checkpoint_at(folder, writers=writers))
    else:
        model(torch.ones(1, 12)).sum().backward()
        optimizer.step()
        state.save(checkpoint_at(folder)).result()
    return [optimizer.state[each]["exp_avg"].full_tensor() for each in model.parameters()]


def test_shards_that_do_not_exist_yet_come_back_as_shards(tmp_path):
    saved = run_ranks(2, wrapped_optimizer, tmp_path)
    assert same(saved[0], run_ranks(3, wrapped_optimizer, tmp_path, 2)[0])


def stages(folder, load):
    """Two pipeline stages, each sharded over two ranks, whose tensors have the same names."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))
    stage = dist.get_rank() // 2
    model = fully_shard(network(stage + 10 * load), mesh=mesh["shard"])
    own = nn.Linear(2, 2, bias=bool(stage))
    state = State(model=model, own=own)
    state.load(checkpoint_at(folder)) if load else state.save(checkpoint_at(folder)).result()
    return whole(model.state_dict()), own.state_dict()


def test_state_that_differs_between_ranks_is_never_mixed(tmp_path):
    assert same(run_ranks(4, stages, tmp_path, False), run_ranks(4, stages, tmp_path, True))
    with pytest.raises(ValueError, match="tied to its 4 ranks"):
        State(model=network()).load(checkpoint_at(tmp_path, writers=4))
    for item in ("model", "own"):
        with pytest.raises(ValueError, match="ranks 0 and 2 hold different parts"):
            export_model(tmp_path, tmp_path / "out", item)


def large_buffer(folder, load):
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.zeros(1 << 18))
    state = State(model=DistributedDataParallel(model))
    model.mask += dist.get_rank() + (50 if load else 1)
    state.load(checkpoint_at(folder)) if load else state.save(checkpoint_at(folder)).result()
    return model.mask.unique().tolist()


def test_a_large_buffer_that_ddp_broadcasts_is_written_by_rank_0_alone(tmp_path):
    run_ranks(2, large_buffer, tmp_path, False)
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) < 1.2 * (1 << 20)
    assert run_ranks(2, large_buffer, tmp_path, True) == [[1.0], [1.0]]


def fixture_items():
    model = nn.Linear(3, 4)
    return {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
        "data": Loader(range(20), 2, shuffle=True, seed=7),
        "progress": {},
    }


def test_a_checkpoint_of_format_1_loads():
    """Two DDP ranks wrote the fixture after one step. Never regenerate it."""
    items = fixture_items()
    State(**items).load(checkpoint_at(FIXTURE, writers=2))
    assert same(items["model"].weight.data, torch.arange(12.0).view(4, 3) - 0.5)
    assert same(items["optimizer"].state[items["model"].bias]["momentum_buffer"], torch.ones(4))
    assert same(items["progress"], {"best": float("inf"), 3: (1, torch.ones(2).bfloat16())})
    assert torch.cat(list(items["data"])).tolist() == [
        2,
        16,
        5,
        3,
        4,
        6,
        17,
        14,
        12,
        19,
        0,
        8,
        1,
        13,
        7,
        10,
    ]
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))


def test_export_needs_no_torch(tmp_path):
    script = (
        "import sys, pathlib; sys.modules['torch'] = None\n"
        "from laststep_cli.export import export_model\n"
        "export_model(*map(pathlib.Path, sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", script, FIXTURE, tmp_path / "out"], check=True)
    assert same(load_file(tmp_path / "out")["weight"], torch.arange(12.0).view(4, 3) - 0.5)


def test_export_names_what_is_wrong_and_loses_nothing(tmp_path):
    taken = tmp_path / "taken"
    taken.write_text("mine")
    with pytest.raises(FileExistsError, match="taken exists"):
        export_model(FIXTURE, taken)
    with pytest.raises(ValueError, match="no module called 'optimizer'; its modules are: model"):
        export_model(FIXTURE, tmp_path / "out", "optimizer")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        export_model(tmp_path, tmp_path / "out")
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    (copy / "rank-00001/tensors-00000.safetensors").unlink()
    (copy / "rank-00000/tensors-00000.safetensors").unlink()
    with pytest.raises(ValueError, match="does not hold all of the tensor model/weight"):
        export_model(copy, tmp_path / "out")
    assert sorted(tmp_path.iterdir()) == [copy, taken]
    assert taken.read_text() == "mine"
