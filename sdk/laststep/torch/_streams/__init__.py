"""Reads streaming datasets, and finds the way back to a position in them."""
