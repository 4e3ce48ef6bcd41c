"""Loads of the weights alone into a `laststep.jax.State`."""

import jax.numpy as jnp
import numpy as np
import pytest

from laststep import Checkpoint, UsageError
from laststep.jax import State
from laststep.jax._weights import select


def tree(n, dtype=jnp.float32, size=3):
    weights = {"w": jnp.full(size, n, dtype), "host": np.full(2, n)}
    return {"params": weights, "moments": {"params": {"w": jnp.full(3, n)}}, "step": n}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("source")
    State(tree(7)).save(checkpoint := Checkpoint(directory, "source", 7, "manual")).result()
    return checkpoint


def test_only_the_weights_are_taken_in_the_type_that_the_script_builds(source):
    state = State(tree(0, jnp.bfloat16) | {"head": jnp.ones(1)})

    state.load_weights(source)

    expected = tree(0) | {"params": tree(7, jnp.bfloat16)["params"], "head": jnp.ones(1)}
    assert repr(state.value) == repr(_sorted(expected))


def _sorted(value):
    return {k: _sorted(v) for k, v in sorted(value.items())} if isinstance(value, dict) else value


def test_weights_of_another_shape_are_refused(source):
    with pytest.raises(UsageError, match=r"params/w: \[3\] there, \[4\] here"):
        State(tree(0, size=4)).load_weights(source)


def test_the_weights_are_the_outermost_params_unless_they_are_named():
    names = ["s/params/w", "s/batch_stats/m", "s/opt/0/mu/params/w", "g/w", "gain"]

    assert select(names, None) == names[:2]
    assert select(names, ["g"]) == ["g/w"]
    with pytest.raises(UsageError, match="weights="):
        select([*names, "t/params/w"], None)
    with pytest.raises(UsageError, match="has no typo"):
        select(names, ["typo"])
