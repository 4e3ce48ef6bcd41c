"""The trackers that need a GPU are stood in for here. tests/stacks has Megatron-Core's own."""

import sys
from types import SimpleNamespace

import torch

from laststep.torch import _random


def state_of(seed):
    return torch.Generator().manual_seed(seed).get_state()


def test_transformer_engines_generators_are_restored_in_place(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    states = {"model-parallel-rng": generator}
    module = SimpleNamespace(get_all_rng_states=lambda: states)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch.distributed", module)
    before = _random.capture()
    first = torch.rand(3, generator=generator)
    assert _random.changed(before, _random.capture()) == ["transformer_engine"]

    _random.restore(before)

    assert torch.equal(torch.rand(3, generator=generator), first)


def test_dtensors_tracker_gets_its_state_when_a_resumed_process_creates_it(monkeypatch):
    class Tracker:
        def __init__(self):
            self.rng_states = {"parallel-rng": state_of(0)}

    module = SimpleNamespace(_rng_tracker=Tracker(), OffsetBasedRNGTracker=Tracker)
    monkeypatch.setitem(sys.modules, "torch.distributed.tensor._random", module)
    module._rng_tracker.rng_states["parallel-rng"] = state_of(7)
    saved = _random.capture()
    module._rng_tracker = None

    _random.restore(saved)

    assert _random.changed(saved, _random.capture()) == []
    assert "dtensor" in _random.capture()
    assert torch.equal(Tracker().rng_states["parallel-rng"], state_of(7))
    assert torch.equal(Tracker().rng_states["parallel-rng"], state_of(0))
