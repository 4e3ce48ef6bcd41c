"""Commits, resumes and deletes checkpoints, on the coordinator.

The three tasks are in `commit.py`, `resume.py` and `garbage_collection.py`.
"""
