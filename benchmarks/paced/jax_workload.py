"""Defines the counterpart of `workload` in JAX, with all of its state sharded."""

import sys
import time
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.paced.journal import Journal
from benchmarks.paced.shape import Shape

OPTIMIZER = optax.adamw(1e-3)


class JaxWorkload:
    """A linear model beside a large frozen array, whose steps sleep as if waiting for a GPU."""

    def __init__(self):
        self.journal, self._shape = Journal(Path(sys.argv[1])), Shape.from_environment()
        self._floats = (int(sys.argv[2]) << 20) // 4
        mesh = Mesh(jax.devices(), ["data"])
        self._layout = jax.tree.map(
            lambda leaf: NamedSharding(mesh, PartitionSpec(*["data"][: leaf.ndim])),
            jax.eval_shape(self._create),
        )
        self._update = jax.jit(_update, out_shardings=self._layout["trained"])

    def initial(self):
        """Returns the state before the first step."""
        return jax.jit(self._create, out_shardings=self._layout)()

    def _create(self):
        weights = jax.random.normal(jax.random.key(0), (64, 64)) / 8
        trained = {"weights": weights, "moments": OPTIMIZER.init(weights), "key": jax.random.key(1)}
        return {"trained": trained, "frozen": jnp.zeros(self._floats)}

    def train(self, state, step):
        """Returns the state after one more step."""
        time.sleep(self._shape.step_seconds)
        trained = self._update(state["trained"])
        checksum = zlib.crc32(trained["weights"].addressable_data(0).tobytes())
        self.journal.note("step", step=step + 1, weights=checksum)
        return state | {"trained": trained}


def _update(trained):
    key, data = jax.random.split(trained["key"])
    weights, (inputs, targets) = trained["weights"], jax.random.normal(data, (2, 16, 64))
    gradient = jax.grad(lambda each: jnp.mean((inputs @ each - targets) ** 2))(weights)
    change, moments = OPTIMIZER.update(gradient, trained["moments"], weights)
    return {"weights": optax.apply_updates(weights, change), "moments": moments, "key": key}
