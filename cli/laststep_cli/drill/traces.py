"""Compares what the ranks recorded in a drill's two runs, and names why they may differ."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Values = dict[str, Any]

CAUSES = {
    "weights": "the weights are not restored: add the model to the state",
    "rng": "a random number generator is not saved ({}): add its state to the checkpoint",
    "data": "the data order is not saved: use laststep.torch.Loader, or save the data position",
    "schedule": "the learning rate scheduler is not saved: add it to the state",
    "other": "something that a step depends on is not in the state, such as the optimizer, "
    "a generator of the script's own, or a counter",
    "nondeterminism": "the job differs from run to run by itself, before any preemption: seed "
    "every random number generator, and use deterministic algorithms",
}
# For scripts whose batches and schedules the probe cannot see, the metrics' names are a clue.
_CLUES = {
    "schedule": re.compile(r"(^|[^a-z])(lr|learning_?rate)($|[^a-z])", re.IGNORECASE),
    "data": re.compile(r"batch|sample|example|index|position|epoch", re.IGNORECASE),
}


@dataclass
class Trace:
    """Holds the metrics, and the checksums of its state, that one rank recorded in a drill's run.

    Each field is keyed by the number of steps that were complete at the time.
    """

    metrics: dict[int, Values] = field(default_factory=lambda: defaultdict(dict))
    """The metrics that the script reported."""
    joined: dict[int, Values] = field(default_factory=lambda: defaultdict(dict))
    """The digests of the rank's state at each `laststep.join`: the start, and every resume."""
    stepped: dict[int, Values] = field(default_factory=lambda: defaultdict(dict))
    """The digests of the rank's state after each step."""

    @property
    def shows_state(self) -> bool:
        """Returns whether the trace has checksums of the weights, or of other saved state."""
        signs = next(iter(self.stepped.values()), {})
        return signs.get("weights") is not None or any(n.startswith("item:") for n in signs)


@dataclass(frozen=True)
class Divergence:
    """The step and the rank at which two runs differ."""

    step: int
    rank: int
    items: dict[str, tuple[Any, Any]]
    """The values that differ, each from the calm and then from the preempted run."""


def read(directory: Path) -> dict[int, Trace]:
    """Reads the files in which a drill's ranks recorded their steps, and returns them by rank."""
    traces: dict[int, Trace] = defaultdict(Trace)
    for path in directory.glob("*.jsonl"):
        for line in path.read_text().splitlines():
            entry = json.loads(line)
            getattr(traces[int(path.stem)], entry["kind"])[entry["step"]] |= entry["values"]
    return traces


def first_divergence(
    calm: Mapping[int, Trace], other: Mapping[int, Trace], ignored: frozenset[str]
) -> Divergence | None:
    """Returns the first step and rank at which a run with preemptions differs from one without.

    `calm` holds the traces of the run without, by rank, and `other` those of the run with. Metrics
    and other values whose names are in `ignored` are not compared.
    """
    found = (each for rank in calm for each in _divergences(rank, calm[rank], other[rank], ignored))
    return min(found, key=lambda each: (each.step, each.rank), default=None)


def _divergences(
    rank: int, calm: Trace, other: Trace, ignored: frozenset[str]
) -> Iterator[Divergence]:
    """Yields each step at which one rank's metrics, weights, batch or schedule differ."""
    for step in sorted({*calm.metrics, *(count - 1 for count in calm.stepped)}):
        items = differing(calm.metrics.get(step, {}), other.metrics.get(step, {}))
        after = differing(calm.stepped.get(step + 1, {}), other.stepped.get(step + 1, {}))
        # A generator that differs does no harm until something is drawn from it.
        items |= {
            name.removeprefix("item:"): values
            for name, values in after.items()
            if name in ("weights", "data", "schedule") or name.startswith("item:")
        }
        if items := {name: values for name, values in items.items() if name not in ignored}:
            yield Divergence(step, rank, items)


def unsteady_metrics(
    calm: Mapping[int, Trace], other: Mapping[int, Trace], before: int
) -> set[str]:
    """Returns the names of the metrics that vary between runs even without a resume, as timings do.

    Those are the ones in which the two runs' traces differ before the step `before`, the first
    resume.
    """
    return {
        name
        for rank in calm
        for step, values in calm[rank].metrics.items()
        if step < before
        for name in differing(values, other[rank].metrics.get(step, {}))
    }


def likely_causes(
    calm: Trace, other: Trace, divergence: Divergence, of_variables: list[str]
) -> list[str]:
    """Returns messages that say why a preempted run may differ from the calm one, likeliest first.

    `calm` and `other` are one rank's traces of the two runs, and `divergence` is where they first
    differ. The state right after the last resume before that point is compared with the calm run's
    at the same step, and the names of the differing values serve as further clues. `of_variables`
    holds ready messages about script variables that were not restored, which are included.
    """
    resumes = sorted(other.joined)[1:]
    if not resumes or divergence.step < resumes[0]:
        return [CAUSES["nondeterminism"]]
    resumed = max(step for step in resumes if step <= divergence.step)
    lost = differing(calm.stepped.get(resumed, {}), other.joined[resumed])
    causes = [CAUSES["weights"]] if "weights" in lost else []
    generators = [n[4:] for n in lost if n.startswith("rng:") and _is_drawn_from(calm, n)]
    if generators:
        causes.append(CAUSES["rng"].format(", ".join(generators)))
    causes += of_variables
    for kind, clue in _CLUES.items():
        # A batch that is drawn at random differs because of the generator.
        explained = kind == "data" and generators
        names = (name for name in divergence.items if " " not in name)  # not the variables
        if not explained and any(name == kind or clue.search(name) for name in names):
            causes.append(CAUSES[kind])
    return causes or [CAUSES["other"]]


def _is_drawn_from(trace: Trace, generator: str) -> bool:
    """Returns whether a random number generator's state changes during the run."""
    return len({values.get(generator) for values in trace.stepped.values()} - {None}) > 1


def differing(calm: Values, other: Values) -> dict[str, tuple[Any, Any]]:
    """Compares two runs' values by name, and returns the pair of values for each name that differs.

    A name that either run lacks, or recorded as None, is skipped.
    """
    return {
        name: (value, other[name])
        for name, value in calm.items()
        if value is not None and other.get(name) is not None and other[name] != value
    }
