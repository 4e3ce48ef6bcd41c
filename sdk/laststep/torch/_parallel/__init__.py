"""Works out how the ranks are arranged, and what that means for data and for checkpoints.

`ranks` gives this process's rank. `groups` reads the groups that it belongs to from meshes and
wrappers, and `layout` computes from them which ranks share a batch and which hold the same part of
the model. `topology` settles that layout for a `State`, with a comparison between `peers` as a
check, and `mesh` passes it on to each `Loader`. `resize` picks whose state a rank loads after the
layout has changed. `ddp` knows which tensors DDP replicates, and restores the order of its
`ddp_buckets`.
"""
