"""Where a resumed run goes on in its epoch, when the batches may have been regrouped since."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Batching:
    """How a dataset becomes each rank's batches."""

    order: dict[str, Any]
    """What decides the order of an epoch's samples, by the names that the user knows."""
    kind: str
    """`indexed`, `stream` (one rank reads it for all), or `fixed` (it cannot be regrouped)."""
    batch_size: int
    """The samples in one batch of the DataLoader."""
    shares: int
    """How many batches of the DataLoader the ranks take together, when each takes one batch."""
    workers: int
    accumulation: int

    @property
    def samples_per_batch(self) -> int:
        return self.batch_size * self.shares

    def changes_since(self, before: Batching) -> dict[str, str]:
        """Return a phrase for each setting that differs, under the setting's name."""
        old, new = before._settings(), self._settings()
        return {
            name: f"was {old.get(name)} and is now {value}"
            for name, value in new.items()
            if old.get(name) != value
        }

    def _settings(self) -> dict[str, Any]:
        return self.order | {
            "per_device_train_batch_size": self.batch_size,
            "the number of ranks": self.shares,
            "dataloader_num_workers": self.workers,
            "gradient_accumulation_steps": self.accumulation,
        }


@dataclass(frozen=True)
class Position:
    """How much of an epoch has been trained on."""

    skipped: int = 0
    """The samples that the current pass over the DataLoader left out, as they came before it."""
    taken: int = 0
    """The batches that each rank has taken from that pass."""

    def samples(self, batching: Batching) -> int:
        return self.skipped + self.taken * batching.samples_per_batch

    def steps(self, batching: Batching) -> int:
        """Return how many whole steps these samples make."""
        return self.samples(batching) // (batching.samples_per_batch * batching.accumulation)


def same_pass(before: Batching, now: Batching) -> bool:
    """Return whether the DataLoader yields what it did, so that its pass can be continued."""
    return dataclasses.replace(before, accumulation=now.accumulation) == now


def carry_over(position: Position, before: Batching, now: Batching) -> Position | None:
    """Return the position after the same samples, or `None` if they are no prefix of the epoch."""
    if same_pass(before, now):
        return position
    if before.order != now.order or before.kind != now.kind:
        return None
    # A stream's workers take turns by whole batches, so both numbers decide the order.
    same_reads = (before.batch_size, before.workers) == (now.batch_size, now.workers)
    if now.kind == "indexed" or (now.kind == "stream" and same_reads):
        return Position(skipped=position.samples(before))
    return None
