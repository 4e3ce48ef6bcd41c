"""Injects random faults into a real job. `python -m tests.chaos` runs it."""
