"""Implements the commands that talk to a cluster. They need only a namespace user's rights."""
