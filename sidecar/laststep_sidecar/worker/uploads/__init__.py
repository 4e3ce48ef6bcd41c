"""Moves a worker's saves from its local stage to object storage."""
