"""Renders a job's status and events. Nothing here decides what happens to the job."""
