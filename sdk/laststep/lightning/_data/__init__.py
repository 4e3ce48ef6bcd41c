"""Resumes a fit's data loaders and logged metrics, in the middle of an epoch too.

`progress` wraps Lightning's loops, and calls the others. `loaders` builds the loaders as the saved
run did, and `position` moves the training loaders to the saved batch. `layout` finds changes in how
the data is batched, and `rebatching` shares out the rest of an epoch after such a change.
`stateful_loaders` checks other libraries' loaders, and `epoch_metrics` restores the running sums.
"""
