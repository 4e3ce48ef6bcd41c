"""Commits, resumes and deletes checkpoints, on the coordinator."""
