"""`jax_leaves.py FOLDER`: two processes save and load, then one raises while the other waits."""

import dataclasses
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import laststep._resume_check.findings
import laststep.jax

# Beyond the test's patience, so that it fails if the error waits for the other process.
laststep.jax.initialize(shutdown_timeout_seconds=3600)
rank, mesh = jax.process_index(), Mesh(jax.devices(), ["x"])
with pytest.raises(RuntimeError, match="reemption"):
    multihost_utils.reached_preemption_sync_point(0)


def tree(grid, seed, axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    shared = jax.make_array_from_callback(grid.shape, sharding, grid.__getitem__)
    return {"shared": shared, "local": jax.device_put(np.int32(seed)), "position": seed}


grid = np.arange(24, dtype=jax.numpy.bfloat16).reshape(4, 6)
for name, url in [("volume", "/checkpoints/a"), ("staged", "s3://bucket/a")]:
    directory = Path(sys.argv[1], name)
    directory.mkdir(exist_ok=True)
    checkpoint = laststep.Checkpoint(
        directory, url, 1, "manual", rank=rank, world_size=2, shared=name == "volume"
    )
    laststep.jax.State(tree(grid, 7 + rank, ["x"])).save(checkpoint).result()
    multihost_utils.sync_global_devices(name)
    assert (directory / "orbax").exists() == (name == "volume")

    state = laststep.jax.State(tree(np.zeros_like(grid), 0, [None, "x"]))
    state.load(checkpoint)

    [shard] = state.value["shared"].addressable_shards
    assert np.array_equal(shard.data, grid[:, 3 * rank : 3 * rank + 3])
    assert state.value["local"].item() == state.value["position"] == 7 + rank


def join(state, checkpoint=None):
    state.on_join()
    if checkpoint:
        state.load(checkpoint)
    return state


def first_tree():
    """The weights are large enough to be summed on the device, and the step will shard them."""
    weights, everywhere = np.ones((512, 512), np.float32), NamedSharding(mesh, PartitionSpec())
    placed = jax.make_array_from_callback(weights.shape, everywhere, weights.__getitem__)
    return {"weights": placed, "seen": np.full(2, rank), "position": 10 * rank}


def managed(tree):
    return laststep.jax.ManagedState(tree, ocp.CheckpointManager(Path(sys.argv[1], "manager")))


# Arrays get the sharding that the step gave them, and each rank its own leaves, from either state.
laststep._resume_check.findings.note_difference = pytest.fail
by_rows = NamedSharding(mesh, PartitionSpec("x"))
step = jax.jit(lambda weights: weights * 2, out_shardings=by_rows)
for name, make in [("plain", laststep.jax.State), ("managed", managed)]:
    directory = Path(sys.argv[1], name)
    directory.mkdir(exist_ok=True)
    checkpoint = laststep.Checkpoint(
        directory, name, 1, "manual", uuid="a", rank=rank, world_size=2
    )
    state = join(make(first_tree()))
    with jax.set_mesh(mesh):
        state.value = state.value | {"weights": step(state.value["weights"])}
        state.value["seen"] += 1
        state.value["position"] += 1
        state.check_first_step()
        state.prepare()
    state.save(checkpoint).result()
    multihost_utils.sync_global_devices(name)

    first = first_tree()
    restored = join(make(first), checkpoint).value

    assert restored["weights"] is first["weights"]
    assert restored["weights"].sharding == by_rows
    [shard] = restored["weights"].addressable_shards
    assert np.array_equal(shard.data, np.full((256, 512), 2))
    assert (restored["seen"].tolist(), restored["position"]) == ([rank + 1] * 2, 10 * rank + 1)


# One process wrote this one, so only what the ranks build shows which leaves are their own.
def grown(expert):
    keys = {"key": jax.random.key(rank), "same_key": jax.random.key(0)}
    return laststep.jax.State(keys | {"expert": jax.numpy.full(2, expert)})


alone = laststep.Checkpoint(Path(sys.argv[1], "alone"), "alone", 1, "resize", rank=rank)
restored = join(grown(0), alone).value
assert (restored["key"] == jax.random.key(5)) == (rank == 0)
assert restored["same_key"] == jax.random.key(6)
assert restored["expert"].tolist() == [7, 7]
again = dataclasses.replace(alone, url="again")
if rank == 0:  # its part of a load, without the wait for rank 1 in Orbax
    state = join(grown(rank))
    state._plan_load(again, laststep.jax._rank_files.Reader(again, "index.json"))
else:
    with pytest.raises(laststep.UsageError, match="each process has its own expert"):
        join(grown(rank), again)

print(f"rank {rank} has all its leaves back")
multihost_utils.sync_global_devices("printed")
if rank == 1:
    raise ArithmeticError("diverged")
threading.Event().wait()
