"""Names what `laststep drill` and the probe in each rank exchange."""

DIRECTORY_VARIABLE = "LASTSTEP_DRILL_DIRECTORY"
STEPS_VARIABLE = "LASTSTEP_DRILL_STEPS"

CARRIED = "variable:"
"""In a trace, this begins the name of a variable that is set before a loop."""
INDEX = "index:"
"""In a trace, this begins the name of a variable that a `for` statement sets."""
