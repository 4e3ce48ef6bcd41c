"""Works out which ranks are data parallel and which split the model, for loading and resuming.

- `ranks` gives this process's rank and the world size.
- `groups` finds the groups of ranks that this rank is in, from meshes and wrappers.
- `layout` computes from those which ranks share a batch, and which hold the same model part.
- `topology` picks the layout for a `State`, and checks it with the help of `peers`.
- `mesh` tells each `Loader` its data-parallel rank.
- `resize` picks whose saved state a rank loads after the layout has changed.
- `ddp` and `ddp_buckets` save and restore the state of DistributedDataParallel itself.
"""
