"""Checks that a resumed run continues exactly, during a job and in `laststep drill`."""
