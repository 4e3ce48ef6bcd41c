"""The decisions of the operator, as pure functions. Start at `plan.plan`."""
