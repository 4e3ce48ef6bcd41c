"""What the sidecar of every worker runs."""
