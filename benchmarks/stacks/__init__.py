"""Compares each training stack under laststep with the same stack on its own."""
