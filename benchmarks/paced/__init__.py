"""Runs a job whose steps take a fixed time, as on a GPU, under laststep, a peer or no tool."""
