"""Holds the operator's copy of the jobs, pods and nodes, and keeps that copy current."""
