"""Describes, compares and checks the leaves of a pytree."""
