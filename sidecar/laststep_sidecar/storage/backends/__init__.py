"""Holds the storage back ends: the code that reads and writes files on a volume or in a bucket.

To add a back end:

1. Write a module here with a class that implements a protocol of `interface.py`. That is
   `StorageBackend` if the ranks can open the files themselves, as on a volume (see `volume.py`).
   It is `ObjectStorage` if the files must be uploaded from a staging directory (see `bucket.py`).
2. Have `open_repository`, in `storage/locations.py`, choose the class for its paths.
3. Allow its URL scheme in `BUCKET_PATTERN`, in the operator's `api/spec.py`.
4. Add it to the `place` fixture in `tests/storage/conftest.py`, which runs the conformance suite
   `tests/storage/test_backends.py` and whole jobs on it.

Commits, resumes, retention and uploads need no change. `memory_tier.py` verifies the copies in
shared memory, and `nofollow.py` and `parallel.py` are helpers for back ends.
"""
