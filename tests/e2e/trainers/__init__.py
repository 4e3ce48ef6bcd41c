"""Holds the training scripts and script wrappers that the end-to-end tests run in pods."""
