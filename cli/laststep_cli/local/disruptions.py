"""Decides when the simulated preemptions of `--preempt-at` and `--kill-at` happen."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from laststep_common.protocol.messages import RankStatus
from laststep_store.schema.records import CheckpointState

NOTICE_SECONDS = 30.0


@dataclass(frozen=True, order=True)
class Disruption:
    """A planned loss of one worker at one step of a local run."""

    step: int
    worker: int
    announced: bool
    """Whether the worker gets a preemption notice first."""

    @property
    def flag(self) -> str:
        """Returns the command-line flag that asks for this kind of loss."""
        return "--preempt-at" if self.announced else "--kill-at"

    @classmethod
    def parse(cls, text: str, announced: bool, workers: int) -> "Disruption":
        """Parses `STEP[:WORKER]` for a job with `workers` workers, or raises `ValueError`."""
        flag = cls(0, 0, announced).flag
        if not (match := re.fullmatch(r"([0-9]{1,15})(?::([0-9]{1,9}))?", text.strip())):
            raise ValueError(
                f"{flag} takes STEP or STEP:WORKER, such as 100 or 100:1, not {text!r}"
            )
        disruption = cls(int(match[1]), int(match[2] or 0), announced)
        if disruption.worker >= workers:
            raise ValueError(f"{flag} {text}: the job's workers are numbered 0 to {workers - 1}")
        return disruption


def next_together(disruptions: Iterable[Disruption]) -> list[Disruption]:
    """Returns the planned preemptions and kills with the lowest step, at most one per worker."""
    ordered = sorted(disruptions)
    return list({d.worker: d for d in ordered if d.step == ordered[0].step}.values())


def is_time(
    disruptions: Sequence[Disruption],
    ranks: Sequence[RankStatus],
    world_size: int,
    state: CheckpointState | None,
) -> bool:
    """Returns whether the next simulated loss of a worker may happen now.

    It may once every rank is waiting at the planned step, with no commit under way. The ranks are
    held at that step, so that the loss happens there however fast they train. A kill also waits
    until the saves that the attempt has inherited are durable, since it could take their copies.
    """
    if disruptions[0].step == 0:
        return True
    arrived = [rank for rank in ranks if rank.waiting and rank.step >= disruptions[0].step]
    # A rank has the result of a written save all through its upload, until it is committed.
    committing = all(rank.results for rank in ranks)
    endangered = state is not None and state.inherited and not all(d.announced for d in disruptions)
    return len(arrived) == world_size and not (committing or endangered)
