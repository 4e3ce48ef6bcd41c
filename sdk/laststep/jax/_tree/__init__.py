"""Describes, compares and checks the leaves of a pytree, without reading or writing any file.

`leaves` names and describes them, `structure` does so for the containers, and `forms` for each
leaf's type and sharding. `digests` computes checksums, and `finite` looks for NaN. On a resume,
`edits` decides about changed hyperparameters, and `first_tree` about which arrays to fill in place.
"""
