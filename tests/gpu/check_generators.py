"""Checks that the random generators of a device are saved and restored."""

import torch

from laststep.torch import State
from tests.pytorch.ranks import checkpoint_at


def test_the_default_generator_and_a_scripts_own_go_on_where_they_were(device, tmp_path):
    own = torch.Generator(device).manual_seed(1)
    state = State(model=torch.nn.Linear(1, 1, device=device), own=own)

    def draw():
        return torch.cat([torch.rand(4, device=device, generator=each) for each in (None, own)])

    draw()
    state.save(checkpoint_at(tmp_path)).result()
    expected = draw()

    state.load(checkpoint_at(tmp_path))

    assert torch.equal(draw(), expected)
