"""Turns preemption notices into save requests and handovers."""
