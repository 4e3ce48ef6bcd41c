"""Loads of the weights alone, and exports for torch.distributed.checkpoint."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import laststep.dcp
from laststep.torch import State
from laststep_cli.export import export_dcp, export_model
from tests.pytorch.ranks import checkpoint_at, same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def net(seed, width=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))


def by_state(folder, model):
    State(model=model, progress={"tokens": 9}).save(checkpoint_at(folder)).result()


def by_dcp_state(folder, model):
    state = laststep.dcp.State({"model": model, "progress": {"tokens": 9}})
    state.save(checkpoint_at(folder)).result()


def by_plain_dcp(folder, model):
    dcp.save({"app": {"model": model.state_dict(), "tokens": 9}}, checkpoint_id=folder)


EACH_SOURCE = pytest.mark.parametrize("save", [by_state, by_dcp_state, by_plain_dcp])


@EACH_SOURCE
def test_only_the_weights_are_taken_and_a_new_head_stays_as_built(tmp_path, save):
    save(tmp_path, net(1))
    model, head, progress = net(2).double(), nn.Linear(2, 3), {"tokens": 0}
    built, generator = head.weight.clone(), torch.get_rng_state()

    State(model=model, head=head, progress=progress).load_weights(checkpoint_at(tmp_path))

    assert torch.equal(torch.get_rng_state(), generator)
    assert same(model.state_dict(), net(1).double().state_dict())
    assert torch.equal(head.weight, built)
    assert progress == {"tokens": 0}


@EACH_SOURCE
@pytest.mark.parametrize("model", [net(2, width=4), nn.Sequential(*net(2), nn.Linear(3, 1))])
def test_weights_that_do_not_fit_are_refused(tmp_path, save, model):
    save(tmp_path, net(1))

    with pytest.raises(ValueError, match=r"not fit|no set of weights"):
        State(model=model).load_weights(checkpoint_at(tmp_path))


def test_a_model_under_another_name_is_refused(tmp_path):
    by_state(tmp_path, net(1))

    with pytest.raises(ValueError, match="name that it has there: model"):
        State(network=net(2)).load_weights(checkpoint_at(tmp_path))


def test_bare_parameters_are_weights_and_the_values_beside_them_are_not(tmp_path):
    def parts(value):
        return {"scale": nn.Parameter(torch.full([2], value)), "seen": torch.tensor(value)}

    State(parts=parts(1.0)).save(checkpoint_at(tmp_path)).result()

    State(parts=(own := parts(0.0))).load_weights(checkpoint_at(tmp_path))

    assert (own["scale"].tolist(), own["seen"].item()) == ([1, 1], 0)


def test_a_state_refuses_to_resume_a_dcp_folder(tmp_path):
    by_plain_dcp(tmp_path, net(1))

    with pytest.raises(ValueError, match="initWeightsOnly"):
        State(model=net(2)).load(checkpoint_at(tmp_path))


@pytest.mark.parametrize("save", [by_state, by_dcp_state])
def test_plain_dcp_loads_an_export(tmp_path, save, monkeypatch):
    monkeypatch.setattr("laststep_cli.dcp_folder._CHUNK_BYTES", 8)
    save(tmp_path / "saved", net(1))
    state = {"model": net(2)} | ({"progress": {"tokens": 0}} if save is by_dcp_state else {})

    export_dcp(tmp_path / "saved", tmp_path / "exported")
    dcp.load(state, checkpoint_id=tmp_path / "exported")

    assert same(state["model"].state_dict(), net(1).state_dict())
    assert state.get("progress", {"tokens": 9}) == {"tokens": 9}


def test_the_model_in_a_dcp_state_is_exported_as_safetensors(tmp_path):
    by_dcp_state(tmp_path / "saved", net(1))

    export_model(tmp_path / "saved", path := tmp_path / "model.safetensors")

    (model := net(2)).load_state_dict(safetensors.torch.load_file(path))
    assert same(model.state_dict(), net(1).state_dict())
    with pytest.raises(ValueError, match="such as 'model'"):
        export_model(tmp_path / "saved", tmp_path / "other", "network")
