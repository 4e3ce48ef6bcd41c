"""Finds what a run, or an edit of its script, has changed in an item of a `State`.

A value that the run has changed is saved, even if no `state_dict` has it. A value that the run has
left alone comes from the script again, so that an edit takes effect. `object_graph` lists an item's
*slots*, which are the attributes and elements that can be reached from it. `attributes` compares
their `digests` with what the script built and saves the changes, and `slots` restores them.
`gradients` saves the gradients that no optimizer has applied yet. `edits` tells a user's edit from
a value that differs at every start. `hyperparameters` applies edits to an optimizer and to its
`schedules`.
"""
