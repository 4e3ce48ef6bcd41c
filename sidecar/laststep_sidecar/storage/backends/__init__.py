"""The places that hold checkpoint files: a volume, a bucket and shared memory."""
