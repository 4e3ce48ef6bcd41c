"""Computes where a resumed run goes on in its epoch, also if the batch size has changed."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Batching:
    """The settings that decide how a dataset becomes each rank's batches."""

    order: dict[str, Any]
    """The settings that decide the order of an epoch's samples, by their names in messages."""
    kind: str
    """The kind of data, which decides whether an epoch can go on with other batch settings.

    It is `indexed` (a map-style dataset), `stream` (one rank reads an iterable dataset for all) or
    `fixed` (the data cannot be rebatched).
    """
    batch_size: int
    """The number of samples in one batch of the DataLoader."""
    shares: int
    """How many batches of the DataLoader the ranks take together, when each takes one batch."""
    workers: int
    """The number of DataLoader workers."""
    accumulation: int
    """The number of batches that each rank takes for one step."""

    @property
    def samples_per_batch(self) -> int:
        """Returns the global batch size: the samples in one batch of each rank, added up."""
        return self.batch_size * self.shares

    def changes_since(self, before: Batching) -> dict[str, str]:
        """Maps each setting that differs from `before` to text such as "was 8 and is now 4"."""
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
    """The part of an epoch that has been trained on."""

    skipped: int = 0
    """How many of the epoch's samples were used before the DataLoader's current iterator began.

    It is above 0 only after a resume that could not continue the saved iterator.
    """
    taken: int = 0
    """How many batches each rank has taken from the DataLoader's current iterator."""

    def samples(self, batching: Batching) -> int:
        """Returns how many of the epoch's samples have been trained on."""
        return self.skipped + self.taken * batching.samples_per_batch

    def steps(self, batching: Batching) -> int:
        """Returns how many whole steps the samples that have been trained on amount to."""
        return self.samples(batching) // (batching.samples_per_batch * batching.accumulation)


def same_pass(before: Batching, now: Batching) -> bool:
    """Returns whether the DataLoader yields the same batches with the settings `before` and `now`.

    It does if they differ in nothing but gradient accumulation.
    """
    return dataclasses.replace(before, accumulation=now.accumulation) == now


def carry_over(position: Position, before: Batching, now: Batching) -> Position | None:
    """Converts a position in an epoch from the batch settings `before` to the settings `now`.

    It returns `None` if that is impossible, because the new settings may put the epoch's samples in
    another order.
    """
    if same_pass(before, now):
        return position
    if before.order != now.order or before.kind != now.kind:
        return None
    # A stream's DataLoader workers take turns by whole batches, so both numbers decide the order.
    same_reads = (before.batch_size, before.workers) == (now.batch_size, now.workers)
    if now.kind == "indexed" or (now.kind == "stream" and same_reads):
        return Position(skipped=position.samples(before))
    return None
