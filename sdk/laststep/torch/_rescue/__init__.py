"""Copies a PyTorch state between two steps, cheaply enough to do that after every step.

- `changes` finds out whether a module or an optimizer has changed in more than its numbers.
- `pieces` describes tensor pieces to another rank.
- `copies` keeps the values that replicated tensors had at a boundary.
- `devices` waits for a GPU, and reads from it while its training is stuck.

`_state.boundaries` puts these together for a `State`.
"""
