"""Defines the names that `laststep drill` shares with its probe in each rank."""

DIRECTORY_VARIABLE = "LASTSTEP_DRILL_DIRECTORY"
"""The environment variable that names the folder for the ranks' traces, and turns the probe on."""
STEPS_VARIABLE = "LASTSTEP_DRILL_STEPS"

CARRIED = "variable:"
"""The prefix, in a drill's trace, of a script variable that is set before a loop."""
INDEX = "index:"
"""The prefix, in a drill's trace, of a script variable that a `for` statement sets."""
