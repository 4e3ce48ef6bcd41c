"""Saves and loads the script's state on one rank."""
