"""The messages and file formats that the library shares with the sidecar and the command."""
