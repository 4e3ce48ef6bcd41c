"""Renders a job's status and Events, and decides nothing about the job. Start at `render`."""
