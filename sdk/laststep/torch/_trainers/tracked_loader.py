"""Gives the framework adapters the `TrackedLoader` with which a `State` resumes a DataLoader."""

from laststep.torch._sources.tracked_loader import TrackedLoader, can_track

__all__ = ["TrackedLoader", "can_track"]
