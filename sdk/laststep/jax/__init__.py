"""Multi-process start-up and checkpoints for JAX."""

from laststep._adapters import packages

packages.require("jax")
packages.require("orbax.checkpoint", "orbax-checkpoint")

from laststep.jax._managed import ManagedState  # noqa: E402
from laststep.jax._startup import initialize  # noqa: E402
from laststep.jax._state import State  # noqa: E402

__all__ = ["ManagedState", "State", "initialize"]
