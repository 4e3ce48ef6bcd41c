"""Checks, from the ranks' own journals, that steps are lost only when nothing still holds them."""

import collections
import itertools
import json
from dataclasses import dataclass, field

# The job saves every second, and a step takes a tenth of that or more. Without a round, the ranks
# wait for about 40 steps.
MAX_UNSAVED_STEPS = 70


@dataclass
class Attempt:
    """The journal entries of one attempt, by rank. Each has an event, a step and a time."""

    ranks: int
    entries: dict[int, list[dict]] = field(default_factory=lambda: collections.defaultdict(list))

    def of(self, rank, event):
        """Returns a rank's entries for one kind of event."""
        return [entry for entry in self.entries.get(rank, ()) if entry["event"] == event]

    @property
    def joined(self):
        """Returns the earliest entry for a return from `laststep.join`, or None."""
        joins = (entry for rank in range(self.ranks) for entry in self.of(rank, "joined"))
        return min(joins, key=lambda entry: entry["time"], default=None)

    @property
    def started(self):
        return min(entries[0]["time"] for entries in self.entries.values())

    @property
    def trained(self):
        """Returns the last step that every rank completed."""
        steps = ([entry["step"] for entry in self.of(r, "trained")] for r in range(self.ranks))
        return min(max(each, default=self.joined["step"]) for each in steps)

    @property
    def written(self):
        """Returns the step of the last save that every rank finished while all were alive."""
        until = min(entries[-1]["time"] for entries in self.entries.values())
        steps = [
            {entry["step"] for entry in self.of(rank, "written") if entry["time"] <= until}
            for rank in range(self.ranks)
        ]
        return max(set.intersection(*steps), default=0)

    @property
    def exited_gracefully(self):
        """Returns whether every rank exited through `laststep.Interrupted`."""
        return all(self.of(rank, "interrupted") for rank in range(self.ranks))


def read_attempts(folder, ranks):
    """Returns the attempts that resumed, oldest first. A journal's name is TOKEN.RANK."""
    attempts = collections.defaultdict(lambda: Attempt(ranks))
    for path in folder.iterdir():
        if lines := path.read_text().split("\n")[:-1]:
            attempts[path.stem].entries[int(path.suffix[1:])] = list(map(json.loads, lines))
    return sorted((each for each in attempts.values() if each.joined), key=lambda a: a.started)


def ended_with_ranks_alive(attempts, fault_spans):
    """Returns each attempt that was ended with all of its ranks alive, with the one after it.

    `fault_spans` are the times during which a fault may have killed a rank or erased the store.
    """
    return [
        (attempt, following)
        for attempt, following in itertools.pairwise(attempts)
        if attempt.exited_gracefully
        or not any(
            began < following.started and attempt.started < end for began, end in fault_spans
        )
    ]


def losses(attempts, fault_spans, ranks_write_to_storage):
    """Yields a sentence for each time that the job gave up steps that it could have kept."""
    for attempt, following in ended_with_ranks_alive(attempts, fault_spans):
        if (resumed := following.joined["step"]) < attempt.trained:
            yield f"all ranks were alive and held step {attempt.trained}, and {resumed} was resumed"
    for attempt, following in itertools.pairwise(attempts):
        stored = max(attempt.joined["step"], attempt.written if ranks_write_to_storage else 0)
        if (resumed := following.joined["step"]) < stored:
            yield f"the storage held step {stored} of all ranks, and {resumed} was resumed"
    for attempt in attempts:
        saves = [entry["step"] for entry in attempt.of(0, "saving")]
        # The ranks learn the interval from the attempt's first rounds.
        steps = [*saves[1:], attempt.trained]
        for earlier, later in itertools.pairwise(steps):
            if later - earlier > MAX_UNSAVED_STEPS:
                yield f"no timed save was made between the steps {earlier} and {later}"
