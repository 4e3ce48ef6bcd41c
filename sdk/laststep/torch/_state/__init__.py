"""Defines `State`, which saves and restores a PyTorch run, and its checks of the script.

- `state` has the class, and `lifecycle` records whether it has joined, loaded and trained.
- `classify` turns each argument of the State into an *item*, which saves and restores one object.
- `items` and `optimizers` define the kinds of item, and `item_set` holds a State's items.
- `deepspeed` has the items of a DeepSpeed engine.
- `boundaries` copies the State after each step, for a rescue.
- `run_changes` saves what no `state_dict` has, and `generators` the global random states.
- `omissions` rejects a script that trains with an unsaved object, with the help of
  `saved_objects` and `optimizer_steps`.
- `resize_check` rejects a checkpoint that does not fit a new number of ranks.
"""
