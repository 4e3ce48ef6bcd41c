"""Starts a multi-process JAX cluster in a TrainingJob, and saves a pytree through Orbax.

Call `initialize` first, and give `laststep.join` a `State`. A script that has an Orbax
`CheckpointManager` of its own gives it a `ManagedState` instead. Importing this package raises
`ImportError` unless supported releases of `jax` and `orbax-checkpoint` are installed.
"""

from laststep._adapters import packages

packages.require("jax")
packages.require("orbax.checkpoint", "orbax-checkpoint")

from laststep.jax._managed import ManagedState  # noqa: E402
from laststep.jax._startup import initialize  # noqa: E402
from laststep.jax._state import State  # noqa: E402

__all__ = ["ManagedState", "State", "initialize"]
