"""Formats counts, durations and lists for status messages and Events."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Returns a number with its noun in the right form, such as "1 step" or "3 steps"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    """Returns a duration rounded for reading, such as "0.5 s", "45 s" or "3 min"."""
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def some(items: Sequence[str], shown: int = 3) -> str:
    """Returns the first `shown` items joined by semicolons, followed by a count of the rest."""
    rest = f", and {len(items) - shown} more" if len(items) > shown else ""
    return "; ".join(items[:shown]) + rest


def place(worker: int, node: str | None) -> str:
    """Returns a worker's name for a message, such as "worker 3 on node-7"."""
    return f"worker {worker} on {node}" if node else f"worker {worker}"
