"""Prints a benchmark's figures beside their targets."""


def print_table(rows):
    """Prints rows that each have a name, a figure, and the figure's upper limit or `None`."""
    print(f"\n{'':64}{'figure':>10}{'target':>10}")
    for name, value, target in rows:
        verdict = (
            "" if target is None else f"{target:10g}  {'met' if value <= target else 'MISSED'}"
        )
        print(f"{name:64}{value:10.2f}{verdict}")
