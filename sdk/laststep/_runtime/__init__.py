"""A rank's part in the job: its session with the sidecar, and the agreement on a sync step."""
