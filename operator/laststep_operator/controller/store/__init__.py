"""The operator's use of the store: one watch, and each namespace's access and share."""
