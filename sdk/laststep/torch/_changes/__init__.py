"""Finds what training, or an edit of the script, has changed in the objects of a `State`.

A value that training has changed is saved, even if no `state_dict` has it. Any other value comes
from the script again at a resume, so that an edit takes effect.

- `object_graph` lists the attributes and container elements that can be reached from an object.
- `digests` reduces each value to a short text, by which two values are compared.
- `attributes` saves those that have changed since `join`, and `slots` restores them.
- `gradients` saves the gradients that no optimizer has applied yet.
- `edits` tells a user's edit from a value that differs at every start.
- `hyperparameters` applies edits to an optimizer, and `schedules` inspects its schedulers.
"""
