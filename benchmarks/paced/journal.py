"""Records what the ranks did and when, and computes the lost time from those records."""

import itertools
import json
import os
import statistics
import time
from typing import NamedTuple


class Step(NamedTuple):
    """One finished training step, with its time and the step count after it."""

    time: float
    count: int
    attempt: int
    """When the process that ran the step began, in nanoseconds."""


class Journal:
    """Writes and reads one file of timestamped events for each rank."""

    def __init__(self, folder):
        self.folder = folder
        self._attempt = time.time_ns()

    def note(self, event, **facts):
        entry = {"event": event, "time": time.time(), "attempt": self._attempt, **facts}
        rank = entry["rank"] = int(os.environ["RANK"])
        with (self.folder / f"journal-{rank}").open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def entries(self, event, rank="*"):
        texts = (path.read_text() for path in self.folder.glob(f"journal-{rank}"))
        entries = (json.loads(line) for text in texts for line in text.split("\n")[:-1])
        return sorted((e for e in entries if e["event"] == event), key=lambda e: e["time"])

    def steps(self, since=0.0, until=float("inf")):
        """Returns the steps that rank 0 finished between two times."""
        steps = (Step(e["time"], e["step"], e["attempt"]) for e in self.entries("step", 0))
        return [step for step in steps if since <= step.time <= until]


def step_seconds(steps):
    """Returns the median time between consecutive steps."""
    return statistics.median(b.time - a.time for a, b in itertools.pairwise(steps))


def lost_seconds(steps, seconds, pace):
    """Returns how much of `seconds` made no net progress, at `pace` seconds per step."""
    return seconds - (steps[-1].count - steps[0].count) * pace


def repeated(steps):
    """Returns how many steps were run again after a restart."""
    return len(steps) - len({step.count for step in steps})


def mean_step_seconds(steps):
    """Returns the mean time between consecutive steps."""
    return (steps[-1].time - steps[0].time) / (len(steps) - 1)


def recovery(entries, moment):
    """Returns the finished steps that a loss at `moment` cost, and the seconds to the next step.

    `entries` are the steps of all ranks, and a step counts as finished if any rank has noted it.
    The result is None if the job has not gone on.
    """
    first = next((e for e in entries if e["attempt"] > moment * 1e9), None)
    if first is None:
        return None
    earlier = (e for e in entries if e["attempt"] <= moment * 1e9)
    last_of_rank = {e["rank"]: e["step"] for e in earlier if e["time"] < first["time"]}
    return max(max(last_of_rank.values()) - (first["step"] - 1), 0), first["time"] - moment
