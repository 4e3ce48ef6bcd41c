"""Follows the script's loop over a `Loader`, to know which batches the steps have used.

A *pass* is what one `iter(loader)` yields. A pass that feeds training steps is an epoch, and any
other is a *peek*. `feed` yields each pass's batches. `tracker` follows the passes, and gives the
position for a checkpoint. To do so it asks `passes` which passes are epochs, `prefetch` how many
batches were drawn and not yet used, and `thread_relay` when a batch from another thread has
arrived. `checks` refuses the loops that a resume could not continue. `epoch_start` watches the code
at the top of an epoch, which a resume runs twice, and `resets` undoes what that code has cleared.
"""
