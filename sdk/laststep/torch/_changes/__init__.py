"""Finds what a run, or an edit of its script, has changed in an item."""
