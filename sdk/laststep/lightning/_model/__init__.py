"""Saves and restores what Lightning's checkpoint lacks of the module, optimizers and callbacks.

`model` puts the loading in order around Lightning's own, and calls the others: `weights` for
parameters and buffers, `optimizers` for optimizers and schedulers, and `attributes` for plain
attributes, with `extra_modules` for the modules that hide among them. `last_weights` keeps the
weights that `on_train_end` replaces.
"""
