"""Decides when an attempt ends, why, and what follows from that."""
