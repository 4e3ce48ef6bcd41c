"""Holds the state and the tasks that the sidecar of every worker has."""
