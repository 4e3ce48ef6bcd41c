"""Defines the messages between a pod's processes and its sidecar, and how they travel."""
