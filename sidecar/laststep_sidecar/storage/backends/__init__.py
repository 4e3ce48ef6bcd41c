"""Holds the storage back ends: the code that reads and writes files on a volume or in a bucket.

To add a back end:

1. Write a module here with a class that implements `StorageBackend`, of `interface.py`.
2. Have `open_repository`, in `storage/locations.py`, choose the class for its paths.
3. Allow its URL scheme in `BUCKET_PATTERN`, in the operator's `api/spec.py`.
4. Add it to the `place` fixture in `tests/storage/conftest.py`, which runs the conformance suite
   `tests/storage/test_backends.py` and whole jobs on it.

Commits, resumes, retention and uploads need no change. `pod_folder.py` has the file operations on a
pod's own memory and disk, and `nofollow.py` and `parallel.py` are helpers for back ends.
"""
