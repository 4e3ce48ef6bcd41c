"""A JAX script that is edited, or given another size, between two attempts."""

import random
import time
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from laststep import Checkpoint, UsageError
from tests.frameworks.jax_runs import Runs, messages, train


@pytest.fixture(params=["State", "ManagedState"])
def runs(request, tmp_path):
    return Runs(tmp_path, managed=request.param == "ManagedState")


def descend(runs, checkpoint, learning_rate, step):
    """Take two steps down a slope of 1."""
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate)

    def update(tree):
        change, moments = optimizer.update(jnp.ones(2), tree["optimizer"])
        return {"params": tree["params"] + change, "optimizer": moments}

    tree = {"params": jnp.zeros(2), "optimizer": optimizer.init(jnp.zeros(2))}
    state = train(runs.join(tree, checkpoint), update)
    return runs.save(state, step), float(state.value["params"][0])


@pytest.mark.parametrize("given_as", [float, optax.constant_schedule])
def test_an_injected_learning_rate_takes_its_new_value_and_keeps_it(runs, caplog, given_as):
    first, _ = descend(runs, None, given_as(1.0), 2)

    second, after_the_edit = descend(runs, first, given_as(0.25), 4)
    _, later = descend(runs, second, given_as(0.25), 6)

    assert (after_the_edit, later) == (-2.5, -3)
    [message] = messages(caplog)
    assert message.startswith("optimizer/hyperparams/learning_rate: the script built it as 1.0")


@pytest.mark.parametrize(
    ("name", "before", "now"),
    [("lr", 0.1234567891, 0.001), ("tau", 0.1, 0.3), ("mix", 1 / 3, 2 / 3), ("depth", 2, 2**20)],
)
def test_a_python_number_that_passes_through_jit_takes_its_new_value(
    tmp_path, caplog, name, before, now
):
    runs = Runs(tmp_path)
    step = jax.jit(lambda tree: tree | {"step": tree["step"] + 1})
    checkpoint = runs.save(train(runs.join({name: before, "step": 0}), step))

    state = runs.join({name: now, "step": 0}, checkpoint)
    resumed = dict(state.value)
    state.load(checkpoint)  # as the best one

    assert resumed == state.value == {name: now, "step": 2}
    assert messages(caplog) == [
        f"{name}: the script built it as {before}, and now as {now}. The new value applies"
    ]


@pytest.mark.parametrize(("name", "kind"), [("noise", float), ("learning_rate", jnp.float32)])
def test_an_edit_of_a_value_that_the_steps_change_is_refused_by_name(runs, name, kind):
    state = train(runs.join({name: kind(1)}), lambda tree: {name: tree[name] / 2})
    checkpoint = runs.save(state)

    assert runs.join({name: kind(1)}, checkpoint).value == {name: 0.25}
    with pytest.raises(UsageError, match=f"{name}: .* 1.0, and now as 3.0, .* changed it to 0.25"):
        runs.join({name: kind(3)}, checkpoint)


def test_weights_keys_counters_ids_and_times_are_no_edits(tmp_path, caplog):
    def build(seed):
        return {
            "params": {"bias": jnp.float32(seed), "temperature": jnp.float32(seed)},
            "offset": jnp.float32(seed),
            "key": jax.random.key(seed),
            "steps": seed,
            "run": f"{seed:03}{uuid.uuid4().hex}",
            "run_id": "abc"[seed],
            "began": time.time(),
            "clock": time.monotonic_ns(),
        }

    runs = Runs(tmp_path)
    first = runs.join(build(1))
    train(first, lambda tree: tree | {"steps": tree["steps"] + 1, "offset": tree["offset"] + 1})

    second = runs.join(build(2), runs.save(first))

    assert (second.value, messages(caplog)) == (first.value, [])


def test_what_may_be_an_edit_or_a_random_value_keeps_its_saved_value_and_says_so(tmp_path, caplog):
    runs, built = Runs(tmp_path), {"seed": 1, "samples": 1_281_167, "data": "crawl/2024"}
    checkpoint = runs.save(runs.join(dict(built)))

    resumed = runs.join({"seed": 2, "samples": 1_431_167, "data": "crawl/2025"}, checkpoint)

    assert resumed.value == built
    assert ["The saved value applies" in each for each in messages(caplog)] == [True] * 3


@pytest.fixture
def resize(tmp_path, monkeypatch):
    """Ranks save what `step` makes of `build(rank)`. Yields each new rank's tree in turn."""
    runs = Runs(tmp_path)

    def resize(build, step, old, new):
        def checkpoint(rank):
            return Checkpoint(tmp_path, "old", 1, "resize", rank=rank, world_size=old)

        for rank in range(old):
            train(runs.join(build(rank)), step).save(checkpoint(rank)).result()
        monkeypatch.setenv("WORLD_SIZE", str(new))
        for rank in range(new):
            yield lambda rank=rank: runs.join(build(rank), checkpoint(rank)).value

    return resize


def add_one(tree):
    return jax.tree.map(lambda leaf: leaf + 1, tree)


@pytest.mark.parametrize("new", [1, 3])
def test_every_rank_refuses_a_size_that_would_mix_up_per_process_state(resize, new):
    def build(rank):
        return {"expert": jnp.full(2, rank), "position": 10 * rank, "shared": jnp.ones(2)}

    for resume in resize(build, add_one, 2, new):
        with pytest.raises(UsageError, match=r"its own expert, position. Run the job at its old"):
            resume()


def test_at_the_same_size_each_rank_gets_its_own(resize):
    ranks = resize(lambda rank: {"expert": jnp.full(2, 10 * rank)}, add_one, 2, 2)

    assert [resume()["expert"][0] for resume in ranks] == [2, 12]


def test_new_ranks_get_keys_and_generators_of_their_own_and_what_all_had_alike(resize):
    def build(rank):
        np.random.seed(rank)
        random.seed(0)
        own = {"key": jax.random.key(rank), "rng": jax.random.PRNGKey(rank), "part": rank}
        return own | {"shared_key": jax.random.key(9), "weights": jnp.zeros(2)}

    def step(tree):
        return tree | {"weights": tree["weights"] + random.random()}

    trees = [
        resume() | {"numpy": np.random.rand(), "random": random.random()}
        for resume in resize(build, step, 2, 5)
    ]

    distinct = {name: len({repr(tree[name]) for tree in trees}) for name in trees[0]}
    own, alike = ("key", "rng", "part", "numpy"), ("shared_key", "weights", "random")
    assert distinct == dict.fromkeys(own, 5) | dict.fromkeys(alike, 1)
    assert trees[1]["key"] == jax.random.key(1)
    assert trees[4]["weights"][0] > 0
