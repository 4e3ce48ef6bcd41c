"""`--preempt-at` and `--kill-at`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from laststep_common.protocol.messages import RankStatus

NOTICE_SECONDS = 30.0


@dataclass(frozen=True, order=True)
class Strike:
    step: int
    worker: int
    announced: bool

    @property
    def flag(self) -> str:
        return "--preempt-at" if self.announced else "--kill-at"

    @classmethod
    def parse(cls, text: str, announced: bool, workers: int) -> "Strike":
        """Raises `ValueError`."""
        flag = cls(0, 0, announced).flag
        if not (match := re.fullmatch(r"([0-9]{1,15})(?::([0-9]{1,9}))?", text.strip())):
            raise ValueError(
                f"{flag} takes STEP or STEP:WORKER, such as 100 or 100:1, not {text!r}"
            )
        strike = cls(int(match[1]), int(match[2] or 0), announced)
        if strike.worker >= workers:
            raise ValueError(f"{flag} {text}: the job's workers are numbered 0 to {workers - 1}")
        return strike


def next_together(strikes: Iterable[Strike]) -> list[Strike]:
    """The earliest strikes, which fall in one attempt. A worker is taken only once in it."""
    ordered = sorted(strikes)
    return list({d.worker: d for d in ordered if d.step == ordered[0].step}.values())


def is_time(strikes: Sequence[Strike], ranks: Sequence[RankStatus], world_size: int) -> bool:
    """The ranks wait at the strike's step, so that it falls there however fast they are."""
    if strikes[0].step == 0:
        return True
    arrived = [rank for rank in ranks if rank.waiting and rank.step >= strikes[0].step]
    # A save that is fully written is moments from its commit: do not make that a coin toss.
    committing = all(rank.results for rank in ranks)
    return len(arrived) == world_size and not committing
