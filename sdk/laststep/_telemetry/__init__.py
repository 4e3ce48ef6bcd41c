"""What a rank measures and reports: metrics, times, energy and stacks."""
