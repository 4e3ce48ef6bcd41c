"""Reads and writes Kubernetes objects, and translates them for the plan."""
