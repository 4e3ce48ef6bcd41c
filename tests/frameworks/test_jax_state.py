"""`laststep.jax` in one process."""

import importlib
import sys
import threading
import tomllib
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import checkpoint_managers as policies

from laststep import Checkpoint, UsageError
from laststep._adapters import packages
from laststep.jax import ManagedState, State, _startup, initialize
from tests.frameworks.examples import ROOT


@pytest.fixture
def save(tmp_path):
    def save(state, step=1, wait=True):
        directory = tmp_path / (name := str(uuid.uuid4()))
        directory.mkdir()
        checkpoint = Checkpoint(directory, str(directory), step, "manual", uuid=name)
        saving = state.save(checkpoint)
        return (saving.result() or checkpoint) if wait else (checkpoint, saving)

    return save


def every_kind(n):
    return {
        "layer/1": [jnp.full((2, 3), n, jnp.bfloat16), jnp.zeros((0, 2))],
        "placed": jax.device_put(np.full(2, n, np.float32), jax.devices()[0]),
        "key": jax.random.key(n),
        "host": (np.full(2, n + 0.1), np.int64(n), np.array(n)),
        "plain": [n, 2**100 + n, n / 3, str(n), bytes([n]), None],
    }


def test_every_kind_of_leaf_comes_back_as_it_was(save):
    state, expected = State(every_kind(0)), every_kind(5)

    state.load(save(State(expected)))

    assert repr(state.value) == repr(dict(sorted(expected.items())))
    assert (state.value["placed"].committed, state.value["layer/1"][0].committed) == (True, False)


def test_a_counter_that_a_step_has_turned_into_an_array_loads(save):
    state = State({"step": 0})

    state.load(save(State({"step": jnp.int32(7)})))

    assert state.value == {"step": 7}


def test_training_goes_on_while_it_writes(save, monkeypatch):
    may_finish, finalize = threading.Event(), ocp.PyTreeCheckpointHandler.finalize
    monkeypatch.setattr(
        ocp.PyTreeCheckpointHandler,
        "finalize",
        lambda *args: may_finish.wait(60) and finalize(*args),
    )
    state = State({"device": jnp.ones(1 << 16), "host": np.ones(3)})

    checkpoint, saving = save(state, wait=False)
    state.value["device"] = jax.jit(jnp.negative, donate_argnums=0)(state.value["device"])
    state.value["host"] *= -1
    assert not saving.done()
    may_finish.set()
    saving.result()

    state.load(checkpoint)
    assert all((np.asarray(leaf) == 1).all() for leaf in state.value.values())


def test_a_changed_tree_is_refused_with_what_differs(save):
    checkpoint = save(State({"w": np.ones(2), "gone": 1}))

    with pytest.raises(UsageError) as refusal:
        State({"w": np.ones(3), "new": 1}).load(checkpoint)

    assert str(refusal.value).splitlines()[1:] == [
        "gone: only in the checkpoint",
        "new: not in the checkpoint",
        "w: float64 [2] in the checkpoint, float64 [3] now",
    ]


def test_a_leaf_that_cannot_be_saved_is_named():
    with pytest.raises(UsageError, match="cannot save data/0, of type Event"):
        State({"data": [threading.Event()]})


@pytest.fixture
def managed(tmp_path):
    def managed(n, **options):
        options = ocp.CheckpointManagerOptions(**options or {"max_to_keep": 2})
        manager = ocp.CheckpointManager(tmp_path / "own", options=options)
        return ManagedState({"w": np.full(2, n)}, manager)

    return managed


def test_a_second_save_of_a_managers_step_must_have_the_same_arrays(save, managed):
    state = managed(1)
    save(state, 10)
    state.value = {"w": state.value["w"].copy()}
    save(state, 10)
    state.value["w"] += 1
    with pytest.raises(UsageError, match="w has changed since step 10 was saved"):
        save(state, 10)


def test_a_manager_resumes_the_committed_step_and_replaces_one_that_was_not(save, managed):
    first, second, third = managed(1), managed(0), managed(0)
    committed, uncommitted = save(first, 10), save(first, 20)
    second._manager.reload()

    second.load(committed)
    again = save(second, 10)
    second.value["w"] = second.value["w"] + 1
    replacement = save(second, 20)

    third._manager.reload()
    for checkpoint, value in (committed, 1), (again, 1), (replacement, 2):
        third.load(checkpoint)
        assert third.value["w"].tolist() == [value] * 2
    with pytest.raises(UsageError, match="does not have that save"):
        third.load(uncommitted)


@pytest.mark.parametrize(
    "options",
    [{"max_to_keep": 0}, {"max_to_keep": 1}, {"preservation_policy": policies.LatestN(1)}],
)
def test_a_manager_with_no_room_for_two_steps_is_refused(managed, options):
    with pytest.raises(UsageError, match=r"(max_to_keep|LatestN\.n) is [01], .* at least 2"):
        managed(1, **options)


def test_a_policy_that_deletes_the_committed_step_is_reported(save, managed, caplog):
    policy = policies.AnyPreservationPolicy([policies.LatestN(1), policies.EveryNSteps(10)])
    state = managed(1, preservation_policy=policy)

    for step in 10, 15, 20:
        save(state, step)

    (record,) = (each for each in caplog.records if each.name == "laststep")
    assert record.levelname == "ERROR"
    assert record.getMessage().startswith("step 15 is gone")


def test_a_step_that_the_script_saved_itself_is_never_replaced(save, managed):
    state = managed(1)
    state._manager.save(10, args=ocp.args.StandardSave({"w": np.zeros(2)}))

    with pytest.raises(UsageError, match="a step 10 that laststep did not save"):
        save(state, 10)

    assert state._manager.restore(10)["w"].tolist() == [0, 0]


def test_initialize_passes_the_cluster_and_detects_nothing(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
    monkeypatch.setattr(_startup.atexit, "register", lambda _: None)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    initialize()
    job = {"MASTER_ADDR": "::1", "MASTER_PORT": "9", "WORLD_SIZE": "4", "RANK": "3"}
    for name, value in (job | {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}).items():
        monkeypatch.setenv(name, value)

    initialize(initialization_timeout=5)

    assert calls == [
        {
            "cluster_detection_method": "deactivate",
            "coordinator_address": "[::1]:9",
            "num_processes": 4,
            "process_id": 3,
            "local_device_ids": [1],
            "initialization_timeout": 5,
        }
    ]


@pytest.mark.parametrize("version", ["0.9.2", "0.11.0.dev1"])
def test_an_unsupported_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(jax, "__version__", version)

    with pytest.raises(ImportError, match=f"does not support jax {version}: pip install 'jax>="):
        importlib.reload(sys.modules["laststep.jax"])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)

    with pytest.raises(ImportError, match="needs orbax-checkpoint"):
        importlib.reload(sys.modules["laststep.jax"])


def test_the_extras_name_the_supported_releases():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

    extras = project["optional-dependencies"]
    assert {*extras["jax"], *extras["transformers"], *extras["lightning"]} == {
        packages.requirement(name) for name in packages.SUPPORTED if name != "pytorch_lightning"
    }
