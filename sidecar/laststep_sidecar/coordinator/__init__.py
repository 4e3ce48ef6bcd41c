"""What only the coordinator runs, which is the sidecar of an attempt's first worker."""
