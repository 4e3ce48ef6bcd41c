"""Holds the tasks that only the coordinator runs: the sidecar of an attempt's first member."""
