"""Implements `laststep doctor`, which checks a cluster's installation of laststep."""
