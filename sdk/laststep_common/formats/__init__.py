"""Defines the files that ranks write and that the sidecar or the command reads."""
