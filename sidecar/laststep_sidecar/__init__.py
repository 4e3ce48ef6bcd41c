"""Implements the sidecar of a worker pod, which connects the pod's ranks to the store and storage.

`app.py` lists the sidecar's tasks. Every sidecar runs those in `worker/`, and the coordinator also
runs those in `coordinator/`. `storage/` reads and writes checkpoints for both.
"""
