"""Decides which pods a job has."""
