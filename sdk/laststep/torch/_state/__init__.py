"""Defines `State`, the kinds of item that it saves, and the scripts that it refuses.

`state` takes a run through `join`, saves and loads, and `lifecycle` records how far that has come.
`classify` turns each argument of the State into an *item* of a kind from `items` or `optimizers`,
and `item_set` keeps those items. Beside the items' own values, a checkpoint holds the `run_changes`
that no `state_dict` has, and the states of the global `generators`. `omissions` refuses a script
that trains with an object that is not among the `saved_objects`, for which `optimizer_steps`
reports each update. `resize_check` refuses a checkpoint that does not fit a new number of ranks.
"""
