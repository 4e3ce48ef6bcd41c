"""`State`, the kinds of item that it saves, and the scripts that it refuses."""
