"""Measures what a rank reports: the script's metrics, its times, GPU energy and waits for peers."""
