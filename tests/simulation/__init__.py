"""Simulates whole jobs deterministically. docs/concepts/simulation.md describes how."""
