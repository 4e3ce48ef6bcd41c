"""Follows the script's training loop: its iterations, and how it ends."""
