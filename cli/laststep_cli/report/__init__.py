"""Implements `laststep report`, which renders a job's status as one HTML page."""
