"""Runs a DDP job whose steps take a fixed time, as on a GPU, under laststep or torchrun."""
