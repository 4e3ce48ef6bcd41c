"""Reads batches from a data loader that the script has built, without changing what it yields.

`source` is what a `PassTracker` sees. It picks one `reader`, which knows how to continue an epoch:

- `skipping` moves a DataLoader's sampler past the used indices, and loads none of them;
- `mosaic` has MosaicML's `StreamingDataset` seek;
- `own_state` loads the state of torchdata's `StatefulDataLoader`, if `trials` show it to be whole;
- `replaying` reads any other stream or wrapper again from the start of the epoch.

`parts` finds the DataLoader inside a wrapper, and `prepared` handles Accelerate's wrappers.
"""
