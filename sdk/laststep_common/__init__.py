"""Holds what the library shares with the operator, the sidecar and the command.

It is no public API. It uses only the standard library, since it runs in the trainer's container.
"""
