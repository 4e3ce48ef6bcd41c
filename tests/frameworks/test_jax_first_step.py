"""JAX scripts whose checkpoints would lack part of their state are refused after one step."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest

import laststep
from laststep import UsageError
from laststep.jax import State
from tests.frameworks.jax_runs import Runs, messages, train

ADAM = optax.adam(0.1)


def create():
    params = {"w": jnp.ones((3, 5)), "b": jnp.ones(5)}
    return {"params": params, "optimizer": ADAM.init(params)}


def update(tree):
    change, moments = ADAM.update(tree["params"], tree["optimizer"])
    return {"params": optax.apply_updates(tree["params"], change), "optimizer": moments}


step, donating = jax.jit(update), jax.jit(update, donate_argnums=0)


@pytest.mark.parametrize("train_step", [step, donating])
def test_a_script_that_never_assigns_the_value_is_refused(train_step):
    state = State(create())
    job, tree = laststep.join(state), state.value

    with pytest.raises(UsageError, match=r"assign what each step returns to state.value"):
        for _ in job.steps(3):
            tree = train_step(tree)

    assert job.step == 0


@pytest.mark.parametrize("in_the_tree", [False, True])
def test_an_optimizer_that_steps_outside_the_tree_is_refused(in_the_tree):
    own = create()
    state = State(own if in_the_tree else {"params": own["params"]})
    job = laststep.join(state)

    with pytest.raises(UsageError, match=r"Optax ScaleByAdamState that state.value does not hold"):
        for _ in job.steps(3):
            own = step(own)
            state.value = state.value | {"params": own["params"]}


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    weights: jax.Array
    updates: int = dataclasses.field(metadata={"static": True})


def test_a_counter_in_a_static_field_is_refused():
    state = State(Model(jnp.ones(2), 0))

    with pytest.raises(UsageError, match="static field of Model"):
        for _ in laststep.join(state).steps(3):
            state.value = Model(state.value.weights, state.value.updates + 1)


def test_a_static_field_that_changes_only_later_is_reported_at_the_resume(tmp_path, caplog):
    runs = Runs(tmp_path)
    state = train(runs.join(Model(jnp.ones(2), 0)), lambda model: model)
    state.value = Model(state.value.weights, 1)

    runs.join(Model(jnp.ones(2), 0), runs.save(state, 5))

    [message] = messages(caplog)
    assert "a static field of Model at step 5" in message


def test_a_step_that_adds_a_node_that_no_resume_could_make_is_refused():
    state = State({"average": None})

    with pytest.raises(UsageError, match="the steps add a Model to the tree"):
        for _ in laststep.join(state).steps(3):
            state.value = {"average": Model(jnp.ones(2), 0)}


def test_a_resumed_script_that_trains_on_with_what_it_built_is_refused(tmp_path):
    runs = Runs(tmp_path)

    def attempt(checkpoint):
        tree = create()
        state = runs.join(tree, checkpoint)
        state.value = step(tree)
        print(state.value["params"]["b"])
        state.check_first_step()
        return runs.save(state)

    checkpoint = attempt(None)

    with pytest.raises(UsageError, match=r"read state.value again after join"):
        attempt(checkpoint)


def only_collects_data(state):
    return jnp.arange(5.0), jax.tree.map(jnp.copy, state.value["params"])


def copies_and_zeros(state):
    params = state.value["params"]
    return [jax.tree.map(how, params) for how in (jnp.copy, jnp.zeros_like, jnp.zeros_like)]


def updates_the_dict_in_place(state):
    state.value.update(step(state.value))


def rejects_its_update(state):
    candidate = step(state.value)
    state.value = state.value
    return candidate


def keeps_the_tree_on_the_host(state):
    on_device = step(state.value)
    state.value = jax.device_get(on_device)
    return on_device


def runs_an_inner_optimizer(state):
    state.value = step(state.value)
    return ADAM.update(jnp.ones(7), ADAM.init(jnp.ones(7)))


@pytest.mark.parametrize(
    "first_step",
    [
        only_collects_data,
        copies_and_zeros,
        updates_the_dict_in_place,
        rejects_its_update,
        keeps_the_tree_on_the_host,
        runs_an_inner_optimizer,
    ],
)
def test_a_first_step_that_loses_nothing_is_not_refused(first_step):
    state = State(create())
    job, variables = laststep.join(state), []

    for _ in job.steps(1):
        variables.append(first_step(state))

    assert job.step == 1


def test_the_loop_does_not_read_the_tree_in_the_scripts_place(tmp_path):
    runs, tree = Runs(tmp_path), create()
    first = runs.join(create(), None)
    first.value = step(first.value)
    job = laststep.Job(state := runs.join(tree, runs.save(first)), 1)
    job._begin_outside(None)

    with pytest.raises(UsageError, match=r"read state.value again after join"):
        for _ in job.steps(3):
            state.value = step(tree)
