"""Starts a multi-process JAX cluster in a TrainingJob, and saves a pytree through Orbax.

Call `initialize` first, and give `laststep.join` a `State`. A script that has an Orbax
`CheckpointManager` of its own gives it a `ManagedState` instead. Importing this package raises
`ImportError` unless supported releases of `jax` and `orbax-checkpoint` are installed.
"""

# `_startup`, `_state` and `_managed` define the three public names. The two states share
# `_tree_state`, which plans each save and load with the help of `_tree` (the leaves), `_resize`
# (another number of processes), `_generators` and `_first_step` (checks of the script).
# `_rank_files` is the format of a rank's folder, and `_background` the thread that writes it.

from laststep._adapters import packages

packages.require("jax")
packages.require("orbax.checkpoint", "orbax-checkpoint")

from laststep.jax._managed import ManagedState  # noqa: E402
from laststep.jax._startup import initialize  # noqa: E402
from laststep.jax._state import State  # noqa: E402

__all__ = ["ManagedState", "State", "initialize"]
