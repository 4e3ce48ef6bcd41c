"""Numbers and lists as people say them."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def some(items: Sequence[str], shown: int = 3) -> str:
    rest = f", and {len(items) - shown} more" if len(items) > shown else ""
    return "; ".join(items[:shown]) + rest


def place(worker: int, node: str | None) -> str:
    return f"worker {worker} on {node}" if node else f"worker {worker}"
