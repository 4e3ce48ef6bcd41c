"""Notices the loss of another pod's node within two seconds, by probing that pod over TCP."""
