"""Defines `Loader`, and deals with the other data loaders that a script has.

`loader` is the public class. It reads batches from a source in `_sources`, follows the script's
loop through a `Feed` from `_loop`, and may yield each step as a `global_batch`. `accelerate` makes
it work with `accelerator.prepare()`. The other files serve `State`. `side_loaders` saves the
Loaders that are not items, such as those for validation. `other_loaders` makes an item of a data
loader that the script has built, and `accelerator_items` lists the items in an `Accelerator`.
`unsaved_loaders` refuses a script whose training loader is not saved.
"""
