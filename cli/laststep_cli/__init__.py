"""Implements the `laststep` command, which is also the kubectl plugin."""
