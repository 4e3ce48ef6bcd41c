"""Implements the commands that change a job, such as `laststep save` and `laststep stop`."""
