"""Turns a dataset into batches, starting from any position within an epoch.

A `Loader` has one *source*: `indexed` for a dataset with a length and indices, or `streamed` for an
`IterableDataset`. Both share `settings`, and both yield each batch with a *cursor*, from which they
can continue later. For streams, `lanes` reads one DataLoader worker's copy of the dataset,
`stream_cursor` holds the position over all copies, `stream_split` decides whether the ranks share
one stream, and `stream_ranks` exchanges the `checksums` that this takes. `held_generators`,
`seeding` and `dataset_state` handle the random number generators and counters inside a dataset.
`sampled_order` draws an epoch's order from a sampler.

`script_loaders` is the source for a data loader that the script has built itself, and `interface`
says what all sources have in common. `tracked_loader` resumes a plain `DataLoader`, for that source
and for the framework adapters. It has `tracked_workers` inside the worker processes, and
`sampler_state` for the samplers' counters.
"""
