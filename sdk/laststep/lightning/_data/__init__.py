"""Resumes a fit's data loaders in the middle of an epoch."""
