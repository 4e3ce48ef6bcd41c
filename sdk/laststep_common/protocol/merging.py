"""Merges what several ranks or workers report into one report."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from laststep_common.protocol.messages import (
    MAX_FINDINGS,
    MAX_GPUS,
    MAX_SECTIONS,
    Difference,
    Edit,
    Measures,
    Timer,
)


def distinct_edits(edits: Iterable[Edit]) -> tuple[Edit, ...]:
    """Returns the first `MAX_FINDINGS` edits, without repeats."""
    return tuple(dict.fromkeys(edits))[:MAX_FINDINGS]


def earliest_differences(differences: Iterable[Difference]) -> tuple[Difference, ...]:
    """Reduces reports of an inexact resume to the earliest one for each item, such as `batch`.

    An item that differs once usually differs from then on, and on every rank. At most
    `MAX_FINDINGS` reports are returned.
    """
    by_item: dict[str, Difference] = {}
    for difference in sorted(differences, key=lambda each: (each.step, each.rank)):
        by_item.setdefault(difference.item, difference)
    return tuple(by_item.values())[:MAX_FINDINGS]


def merge_measures(parts: Sequence[Measures]) -> Measures:
    """Merges the times and energy measured by a worker's ranks, or by a job's workers, into one.

    The restore time and the stall time are those of the slowest rank. The other ranks wait for it
    inside a step, so that wait is subtracted from their training time.
    """
    restore = max((part.restore_seconds for part in parts), default=0.0)
    stall = max((part.stall_seconds for part in parts), default=0.0)
    sections: dict[str, Timer] = {}
    joules: dict[str, float] = {}
    training = 0.0
    for part in parts:
        waited = (restore - part.restore_seconds) + (stall - part.stall_seconds)
        training = max(training, part.training_seconds - waited)
        for name, timer in part.sections.items():
            if name not in sections or timer.seconds > sections[name].seconds:
                sections[name] = timer
        for gpu, used in itertools.islice(part.joules.items(), MAX_GPUS):
            joules[gpu] = max(joules.get(gpu, 0.0), used)
    return Measures(
        restore_seconds=restore,
        stall_seconds=stall,
        training_seconds=training,
        sections=dict(itertools.islice(sections.items(), MAX_SECTIONS)),
        joules=joules,
        work=tuple(work for part in parts for work in part.work),
    )
