"""Saves a DeepSpeed engine as several items of a State, with no collective and no gathering.

`engine.save_checkpoint` has barriers and blocks until its files are written, and the optimizers'
`state_dict`s need pickle. So these modules read the engine's attributes. None imports DeepSpeed.

- `engine` recognizes an engine, refuses what cannot be saved, and lists its items.
- `weights` has the item for the model, and `optimizer` the one for the optimizer.
- `partitions` finds the master weights of each kind of optimizer.
- `counters` saves the step counts and the loss scale.
- `accumulation` saves the gradients of an unfinished accumulation.
"""
