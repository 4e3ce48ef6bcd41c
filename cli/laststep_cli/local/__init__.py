"""Runs a job on one machine, with the operator's and the sidecar's logic around local processes."""
