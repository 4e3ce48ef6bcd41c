"""Other versions of PyTorch than the one installed."""

import runpy
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import laststep.torch
from laststep.torch import State
from tests.pytorch.ranks import run_ranks


@pytest.mark.parametrize("version", ["1.13.1", "2.5.1+cu124"])
def test_an_old_version_is_refused_by_the_import(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.6 or later") as error:
        runpy.run_path(laststep.torch.__file__)
    assert version in str(error.value)
    monkeypatch.delitem(sys.modules, "laststep.torch")
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.6 or later"):
        from laststep.torch import Loader  # noqa: F401


@pytest.mark.parametrize("version", ["2.6.0a0+df5bbc0.nv24.12", "2.10.0", "3.0.0.dev20300101"])
def test_no_version_is_too_new(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", version)
    assert runpy.run_path(laststep.torch.__file__)["State"] is State


def test_the_extra_asks_for_the_same_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = "torch>={}.{}".format(*laststep.torch._OLDEST_TORCH)
    assert wanted in project["optional-dependencies"]["torch"]


def build_without_internals():
    model = DistributedDataParallel(nn.Linear(1, 1))
    model.reducer = mock.Mock(["_reset_state", "prepare_for_forward", "prepare_for_backward"])
    for item in (model, model.module):
        with pytest.raises(RuntimeError, match=r"lacks reducer\._autograd_hook, which"):
            State(model=item)
    del model._comm_hooks
    with pytest.raises(RuntimeError, match="lacks _comm_hooks, which"):
        State(model=model)
    State(model=nn.Linear(1, 1))


def test_missing_ddp_internals_show_when_the_state_is_built():
    run_ranks(1, build_without_internals)
