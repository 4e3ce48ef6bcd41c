"""A small regression in multi-process JAX, with its batch and its weights sharded."""

import argparse
import functools
import hashlib

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import laststep.jax

SAMPLES, BATCH, WIDTH = 256, 32, 16
BATCHES = SAMPLES // BATCH

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--manager", help="save there, through the script's own CheckpointManager")
args = parser.parse_args()

laststep.jax.initialize()

mesh = Mesh(jax.devices(), ["data"])
by_rows, replicated = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
optimizer = optax.adam(optax.cosine_decay_schedule(0.03, 100))


def create():
    """Returns the initial state of training: parameters, optimizer state and a random key."""
    hidden, out, key = jax.random.split(jax.random.key(0), 3)
    params = {
        "hidden": jax.random.normal(hidden, (WIDTH, WIDTH)) / 4,
        "out": jax.random.normal(out, (WIDTH, 1)) / 4,
    }
    return {"params": params, "optimizer": optimizer.init(params), "key": key}


def batch_at(step):
    """Returns the batch, which depends only on the step, so the data needs no state."""
    samples = jax.random.normal(jax.random.key(1), (SAMPLES, WIDTH))
    order = jax.random.permutation(jax.random.key(step // BATCHES), SAMPLES)
    rows = order.reshape(BATCHES, BATCH)[step % BATCHES]
    return jax.lax.with_sharding_constraint(samples[rows], by_rows)


def loss_of(params, x, key):
    hidden = jnp.tanh(x @ params["hidden"])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    return jnp.mean((hidden @ params["out"] - jnp.sin(x[:, :1])) ** 2)


layout = jax.tree.map(lambda leaf: by_rows if leaf.ndim else replicated, jax.eval_shape(create))


@functools.partial(jax.jit, donate_argnums=0, out_shardings=(layout, replicated))
def train_step(tree, step):
    key, dropout = jax.random.split(tree["key"])
    loss, gradients = jax.value_and_grad(loss_of)(tree["params"], batch_at(step), dropout)
    updates, moments = optimizer.update(gradients, tree["optimizer"])
    params = optax.apply_updates(tree["params"], updates)
    return {"params": params, "optimizer": moments, "key": key}, loss


tree = jax.jit(create, out_shardings=layout)()
if args.manager:
    manager = ocp.CheckpointManager(
        args.manager, options=ocp.CheckpointManagerOptions(max_to_keep=4)
    )
    state = laststep.jax.ManagedState(tree, manager)
else:
    state = laststep.jax.State(tree)

job = laststep.join(state)
for step in job.steps(args.steps):
    state.value, loss = train_step(state.value, step)
    job.report(loss=loss)

weights = jax.tree.leaves(process_allgather(state.value["params"], tiled=True))
if job.rank == 0:
    print(f"updates: {state.value['optimizer'][0].count}")
    print(f"weights sha256: {hashlib.sha256(b''.join(w.tobytes() for w in weights)).hexdigest()}")
