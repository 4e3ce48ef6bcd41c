"""Follows the script's loop over a data loader, to know which batches the steps have used.

A *pass* is what one `iter(loader)` yields. A pass that feeds training steps is an epoch, and any
other is a *peek*. `feed` yields each pass's batches. `tracker` follows the passes, and gives the
position for a checkpoint. To do so it asks `passes` which passes are epochs, `prefetch` how many
batches were drawn and not yet used, and `thread_relay` when a batch from another thread has
arrived. `checks` refuses the loops that a resume could not continue. `epoch_start` watches the code
at the top of an epoch, which a resume runs twice, and `resets` undoes what that code has cleared.
`epoch_range` moves `for epoch in range(n)` to the interrupted epoch, from the records that each
loader's `epoch_count` has saved.
"""
