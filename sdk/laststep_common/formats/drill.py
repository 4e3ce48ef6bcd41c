"""Defines the names that `laststep drill` shares with the code that traces each rank's steps."""

DIRECTORY_VARIABLE = "LASTSTEP_DRILL_DIRECTORY"
"""The environment variable that makes each rank trace its steps, into the folder that it names."""
STEPS_VARIABLE = "LASTSTEP_DRILL_STEPS"
FREQUENT_VARIABLE = "LASTSTEP_DRILL_FREQUENT_STEPS"
"""The environment variable that lists the only steps with a frequent save, between commas."""

CARRIED = "variable:"
"""The prefix, in a drill's trace, of a script variable that is set before a loop."""
INDEX = "index:"
"""The prefix, in a drill's trace, of a script variable that a `for` statement sets."""
