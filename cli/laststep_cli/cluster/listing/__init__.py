"""Implements `laststep list`, which prints a table of jobs."""
