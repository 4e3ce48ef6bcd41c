"""Moves a worker's saves from its staging directory to object storage."""
