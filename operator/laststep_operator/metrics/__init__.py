"""Serves the operator's Prometheus metrics and its health check."""
