"""Decides when an attempt ends, why, and what follows. Failure rules are in `failure_policy`."""
