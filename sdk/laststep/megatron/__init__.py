"""Saves and resumes a Megatron-Core run, from the sharded state dicts of its model and optimizer.

- `_state` defines `State`.
- `_run` builds the sharded state dict, and loads one.
- `_shards` converts it to what PyTorch Distributed Checkpoint saves, and back.
- `_optimizers` makes up for what Megatron's optimizers do not save or create.
"""

from laststep.megatron._state import State

__all__ = ["State"]
