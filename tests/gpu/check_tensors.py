"""Checks how tensors get back onto a device, and that frozen and quantized ones are saved there."""

import pytest
import torch
import torch.multiprocessing
from torch import nn

from laststep.torch import State
from tests.pytorch.ranks import checkpoint_at


def save(state, folder):
    state.save(checkpoint := checkpoint_at(folder)).result()
    return checkpoint


def test_tensors_of_several_blocks_and_any_strides_are_loaded_in_place(device, tmp_path):
    def build(fill):
        shapes = {"large": [9, 1 << 20], "odd": [3], "transposed": [5, 7]}
        tensors = {name: fill(shape, device=device) for name, shape in shapes.items()}
        return tensors | {"odd": tensors["odd"].half(), "transposed": tensors["transposed"].T}

    saved, loaded = build(torch.randn), build(torch.zeros)
    before = dict(loaded)

    State(values=loaded).load(save(State(values=saved), tmp_path))

    assert all(loaded[name] is each for name, each in before.items())
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_frozen_weights_are_linked_until_one_element_changes(device, tmp_path):
    model = nn.Linear(1024, 1024, device=device).requires_grad_(False)
    state = State(model=model)
    first, second = (save(state, tmp_path / name).directory for name in "ab")
    model.weight.data[3, 5] += 1
    other = nn.Linear(1024, 1024, device=device)

    State(model=other).load(save(state, tmp_path / "c"))

    [written], [linked] = (list(each.glob("*/*-frozen-*")) for each in (first, second))
    assert written.samefile(linked)
    assert torch.equal(other.weight, model.weight)


def resume_on_the_second_gpu(_, folder):
    """Loads in a process that never calls `set_device`, and has no context on the first GPU."""
    values = {"made by the run": torch.ones(4, device="cuda:1")}
    checkpoint = save(State(model=nn.Linear(2, 2, device="cuda:1"), values=values), folder)
    values = {}

    State(model=nn.Linear(2, 2, device="cuda:1"), values=values).load(checkpoint)

    assert values["made by the run"].device == torch.device("cuda:1")
    assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.needs(cuda=True, gpus=2)
def test_a_resume_uses_only_the_models_gpu(device, tmp_path):
    torch.multiprocessing.spawn(resume_on_the_second_gpu, (tmp_path,))


def steps_after_a_save_and_after_its_load(device, folder, make_optimizer):
    """Returns the weights that two more steps give in either case, and the loaded optimizer."""
    found = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        model = nn.Linear(512, 512, device=device)
        state = State(model=model, optimizer=(optimizer := make_optimizer(model.parameters())))
        if seed:
            state.load(checkpoint_at(folder))
        for step in range(seed, 3):
            model(torch.randn(4, 512, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                save(state, folder)
        found.append(model.weight)
    return *found, optimizer


@pytest.mark.needs(cuda=True, package="bitsandbytes")
def test_a_paged_optimizer_resumes_exactly_and_stays_paged(device, tmp_path):
    from bitsandbytes.optim import PagedAdamW8bit

    calm, resumed, loaded = steps_after_a_save_and_after_its_load(device, tmp_path, PagedAdamW8bit)

    assert torch.equal(calm, resumed)
    assert loaded.state[resumed]["state1"].is_paged


@pytest.mark.needs(cuda=True, package="torchao")
def test_a_compiled_8_bit_optimizer_resumes_exactly(device, tmp_path):
    from torchao.optim import AdamW8bit

    calm, resumed, _ = steps_after_a_save_and_after_its_load(device, tmp_path, AdamW8bit)

    assert torch.equal(calm, resumed)
