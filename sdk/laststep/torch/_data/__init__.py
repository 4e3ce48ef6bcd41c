"""Defines `Loader`, and deals with the other data loaders that a script has.

`loader` is the public class. It reads batches from a source in `_sources`, follows the script's
loop through a `Feed` from `_loop`, and may yield each step as a `global_batch`. `accelerate` makes
it work with `accelerator.prepare()`. The other files serve `State`. `side_loaders` saves the
Loaders that are not items, such as those for validation. `other_loaders` saves torchdata's loader
if it passes the `stateful_trial`, and refuses other libraries' loaders. `unsaved_loaders` refuses a
script whose training loader is not saved.
"""
