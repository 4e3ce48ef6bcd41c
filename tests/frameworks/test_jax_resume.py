"""What a JAX resume does to device memory, to the script's own arrays, and to generators."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import laststep
from laststep import Checkpoint, UsageError
from laststep.jax._tree import digests
from tests.frameworks.jax_runs import Runs, messages, train

SIZE = 1 << 17
RELEASED = Path(__file__).parent / "jax_0.1.0"


@pytest.fixture(params=["State", "ManagedState"])
def runs(request, tmp_path):
    return Runs(tmp_path, managed=request.param == "ManagedState")


def add_one(tree):
    return jax.tree.map(lambda leaf: leaf + 1, tree)


donating = jax.jit(add_one, donate_argnums=0)


def large(value=0):
    return jax.device_put(np.full(SIZE, value, np.float32), jax.devices()[0])


def large_buffers(arrays):
    return {array.unsafe_buffer_pointer() for array in arrays if array.shape == (SIZE,)}


@pytest.fixture
def counts(monkeypatch):
    """The number of large buffers each time that Orbax has just read its arrays."""
    counts, restore = [], ocp.Checkpointer.restore

    def counting(*args, **kwargs):
        restored = restore(*args, **kwargs)
        counts.append(len(large_buffers(jax.live_arrays()) - large_buffers(others)))
        return restored

    others = jax.live_arrays()
    monkeypatch.setattr(ocp.Checkpointer, "restore", counting)
    return counts


def test_the_state_is_never_held_twice_though_variables_refer_to_the_first_tree(runs, counts):
    def attempt(checkpoint, step):
        weights, frozen = large(), large(7)
        state = runs.join({"weights": weights, "frozen": frozen}, checkpoint)
        train(state, lambda tree: {"weights": donating(tree["weights"]), "frozen": frozen})
        assert (state.value["weights"][0], frozen[0]) == (step, 7)
        return runs.save(state, step)

    attempt(attempt(attempt(None, 2), 4), 6)

    assert counts == [2, 2]


def test_a_first_tree_that_nothing_else_refers_to_is_freed_before_the_load(runs, counts):
    checkpoint = runs.save(train(runs.join({"weights": large()}), add_one))

    state = runs.join({"weights": large()}, checkpoint)

    assert (counts, state.value["weights"][0]) == ([1], 2)


def test_first_weights_that_the_script_keeps_as_a_reference_stay_as_they_were(runs):
    reference = large()
    checkpoint = runs.save(train(runs.join({"weights": reference}), add_one))

    reference = large()
    state = runs.join({"weights": reference}, checkpoint)

    assert (reference[0], state.value["weights"][0]) == (0, 2)


def test_a_copy_of_the_first_weights_that_is_made_after_join_is_of_the_first_weights(runs):
    def attempt(checkpoint, step):
        weights = large()
        state = runs.join({"weights": weights}, checkpoint)
        reference = weights.astype(jnp.bfloat16)
        checkpoint = runs.save(train(state, donating), step)
        assert (reference[0], state.value["weights"][0]) == (0, step)
        return checkpoint

    attempt(attempt(attempt(None, 2), 4), 6)


def test_a_base_key_stays_the_base_key_while_the_leaf_moves_on(runs):
    split = jax.jit(lambda tree: {"key": jax.random.split(tree["key"])[0]}, donate_argnums=0)
    first = train(runs.join({"key": jax.random.key(3)}), split)

    base = jax.random.key(3)
    second = runs.join({"key": base}, runs.save(first))

    assert base == jax.random.key(3)
    assert second.value["key"] == first.value["key"] != base


def test_two_leaves_that_are_one_array_get_their_own_values(runs):
    def build():
        device, host = large(), np.zeros(2)
        return {"a": device, "b": device, "c": host, "d": host}

    state = runs.join(build())
    train(state, lambda tree: {name: leaf + ord(name) for name, leaf in tree.items()}, 1)
    stepped = runs.save(state)
    untouched = runs.save(runs.join(jax.tree.map(lambda leaf: leaf + 0, state.value)), 2)

    for checkpoint in stepped, untouched:
        tree = runs.join(build(), checkpoint).value
        assert [leaf[0] for leaf in tree.values()] == list(b"abcd")


def test_numpy_leaves_that_the_steps_write_into_are_filled_in_place(runs):
    def attempt(checkpoint, step):
        seen = np.zeros(3)
        state = runs.join({"seen": seen, "limit": 9}, checkpoint)
        seen += 1
        state.check_first_step()
        assert seen.tolist() == [step] * 3
        return runs.save(state, step)

    attempt(attempt(None, 1), 2)


def test_a_checkpoint_that_does_not_fit_costs_no_array(runs):
    checkpoint = runs.save(runs.join({"weights": large(1), "head": jnp.ones(8)}))
    tree = {"weights": large(5), "head": jnp.ones(9)}
    state = runs.join(tree)

    with pytest.raises(UsageError, match=r"head: float32 \[8\] in the checkpoint"):
        state.load(checkpoint)

    assert state.value is tree
    assert tree["weights"][0] == 5


@pytest.mark.parametrize("resumed", [False, True])
def test_loading_the_best_leaves_the_last_tree_to_a_script_that_kept_it(runs, resumed):
    state = train(runs.join({"weights": large()}), donating)
    best = runs.save(state, 2)
    final = runs.save(train(state, donating), 4)
    if resumed:
        state = runs.join({"weights": large()}, final)

    last = state.value
    state.load(best)

    assert (last["weights"][0], state.value["weights"][0]) == (4, 2)


def test_loading_the_best_frees_the_last_tree_first(runs, counts):
    state = train(runs.join({"weights": large()}), donating)
    best = runs.save(state, 2)
    train(state, donating)

    state.load(best)

    assert (counts, state.value["weights"][0]) == ([1], 2)


def test_leaves_come_back_in_the_form_that_the_steps_gave_them(runs):
    def build():
        return {
            "scale": 0.5,
            "count": 0,
            "host": np.ones(2, np.float32),
            "half": jnp.ones(2, jnp.bfloat16),
            "placed": jnp.ones(2),
        }

    def step(tree):
        tree = jax.jit(add_one)(tree)
        placed = jax.device_put(tree["placed"], jax.devices()[0])
        return tree | {"half": tree["half"].astype(jnp.float32), "placed": placed}

    def forms(tree):
        return {name: (repr(leaf), leaf.committed) for name, leaf in tree.items()}

    first = train(runs.join(build()), step, 1)

    second = runs.join(build(), runs.save(first))

    assert forms(second.value) == forms(first.value)
    assert (second.value["scale"] * jnp.ones(1, jnp.bfloat16)).dtype == jnp.bfloat16


def test_leaves_that_the_steps_have_added_or_removed_come_back_so(runs):
    def build():
        return {"weights": jnp.ones(2), "losses": [], "head": None, "warm_up": {"left": 1}}

    state = train(runs.join(build()), lambda tree: tree | {"losses": [*tree["losses"], 0.5]})
    early, expected_early = runs.save(state, 2), repr(jax.tree.flatten(state.value))
    head = {"key": jax.random.key(1), "optimizer": optax.adam(1).init(large(1))}
    state.value = state.value | {"head": head, "warm_up": {}}

    resumed = runs.join(build(), runs.save(state, 3))
    assert repr(jax.tree.flatten(resumed.value)) == repr(jax.tree.flatten(state.value))
    resumed.load(early)
    assert repr(jax.tree.flatten(resumed.value)) == expected_early


def draw():
    return random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn()


@pytest.mark.parametrize("draws_before_the_loop", [False, True])
def test_the_global_generators_go_on_where_they_were(runs, draws_before_the_loop):
    def attempt(checkpoint, steps):
        random.seed(1)
        np.random.seed(1)
        state = runs.join({"step": 0}, checkpoint)
        split = draws_before_the_loop and draw()
        state.on_loop_start()
        return state, split, [draw() for _ in range(steps)]

    _, split, undisturbed = attempt(None, 2)
    state, _, _ = attempt(None, 1)
    checkpoint, after_saving = runs.save(state), [draw()]

    _, split_again, resumed = attempt(checkpoint, 1)

    assert split_again == split
    assert resumed == after_saving == undisturbed[1:]


@pytest.mark.parametrize("drawing", ["before the loop", "in each step", "in some steps"])
def test_a_loop_of_the_scripts_own_draws_the_same_numbers_after_resumes(tmp_path, drawing):
    runs = Runs(tmp_path)
    drawing_steps = {"in each step": range(9), "in some steps": (0, 4, 8)}.get(drawing, ())

    def attempt(checkpoint, end):
        random.seed(1)
        np.random.seed(1)
        state = runs.join({"step": 0, "sum": 0.0}, checkpoint)
        split = sum(draw()) if drawing == "before the loop" else 0

        def step(tree):
            drawn = sum(draw()) if tree["step"] in drawing_steps else 0
            return {"step": tree["step"] + 1, "sum": tree["sum"] + split + drawn}

        return train(state, step, end - state.value["step"])

    checkpoint = None
    for end in 2, 5, 7:
        checkpoint = runs.save(attempt(checkpoint, end), end)

    assert attempt(checkpoint, 9).value == attempt(None, 9).value


@pytest.mark.parametrize("seeded", [True, False])
def test_draws_both_before_a_loop_of_the_scripts_own_and_in_it_are_repeated(tmp_path, seeded):
    runs = Runs(tmp_path)

    def attempt(checkpoint, end):
        if seeded or not checkpoint:
            random.seed(1)
            np.random.seed(1)
        state = runs.state({"sum": 0.0})
        with mock.patch.object(laststep.Job, "_begin_outside", resuming(state, checkpoint)):
            job = laststep.join(state, step=checkpoint.step if checkpoint else 0)
        split = sum(draw())
        while job.step < end:
            state.value = {"sum": state.value["sum"] + split * sum(draw())}
            job.advance()
        return state

    def resuming(state, checkpoint, begin=laststep.Job._begin_outside):
        return lambda job, *args: (begin(job, *args), checkpoint and state.load(checkpoint))

    checkpoint = None
    for end in 1, 3:
        checkpoint = runs.save(attempt(checkpoint, end), end)

    assert attempt(checkpoint, 5).value == attempt(None, 5).value


def test_a_leaf_that_is_not_restored_as_it_was_saved_is_reported(tmp_path, caplog):
    runs = Runs(tmp_path, managed=True)

    def lossy(tree):
        return ocp.args.StandardSave(tree | {"moments": tree["moments"].at[SIZE // 2].set(0)})

    checkpoint = runs.save(runs.join({"weights": large(1), "moments": large(1)}, save_args=lossy))
    runs.join({"weights": large(), "moments": large()}, checkpoint)

    [message] = messages(caplog)
    assert "moments at step 1: what was restored" in message


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int4, jnp.bool_, jnp.complex64])
def test_a_digest_on_the_device_sees_two_elements_change_places(dtype):
    array = np.zeros((SIZE, 8), dtype)
    array[0, 1] = 1

    one, same, other = (digests.of(jax.device_put(each)) for each in (array, array, array[::-1]))

    assert one == same != other


def test_the_scripts_own_arguments_may_wrap_the_tree_and_leave_out_frozen_weights(tmp_path, caplog):
    def attempt(checkpoint, step):
        def wrapped(kind):
            return lambda tree: ocp.args.Composite(state=kind({"weights": tree["weights"]}))

        frozen = large(7)
        state = Runs(tmp_path, managed=True).join(
            {"weights": large(), "frozen": frozen},
            checkpoint,
            save_args=wrapped(ocp.args.StandardSave),
            restore_args=wrapped(ocp.args.StandardRestore),
        )
        if checkpoint:
            state.value = state.value["state"] | {"frozen": frozen}
        train(state, lambda tree: tree | {"weights": donating(tree["weights"])})
        assert (state.value["weights"][0], frozen[0]) == (step, 7)
        return Runs(tmp_path).save(state, step)

    attempt(attempt(None, 2), 4)

    assert messages(caplog) == []


def test_a_checkpoint_of_release_0_1_0_loads(runs, tmp_path, request, caplog):
    """The release saved, at step 3, what `build(3)` returns with a `learning_rate` of 0.1."""

    def build(n, learning_rate):
        return {
            "weights": jnp.full((2, 3), n, jnp.bfloat16),
            "key": jax.random.key(n),
            "host": np.full(2, n),
            "step": n,
            "learning_rate": learning_rate,
        }

    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    directory = tmp_path / request.node.callspec.params["runs"]
    first = build(0, 0.5)

    state = runs.join(first, Checkpoint(directory, str(directory), 3, "manual"))

    assert repr(state.value) == repr(dict(sorted(build(3, 0.1).items())))
    assert repr(first) == repr(build(0, 0.5))
    [message] = messages(caplog)
    assert message.startswith("learning_rate: the script builds it as 0.5, and the checkpoint has")


def test_the_index_keeps_the_version_that_release_0_1_0_reads(tmp_path):
    runs = Runs(tmp_path)

    checkpoint = runs.save(runs.join({"step": 3}))

    index = json.loads((checkpoint.directory / "rank-00000/index.json").read_text())
    assert (index["version"], index["leaves"]["step"]["value"]) == (1, 3)
