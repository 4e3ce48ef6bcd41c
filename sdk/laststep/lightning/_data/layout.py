"""Detects changes in how the data is batched, and refuses those that a resume cannot follow.

A layout is all that decides which samples the n-th batch holds: the number of ranks, and each
loader's length, batch size and sampler.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from laststep.errors import UsageError
from laststep.lightning._data.rebatching import order_of
from laststep.lightning._data.stateful_loaders import is_from_torchdata, is_stateful
from laststep.torch._data.loader import Loader


def describe(trainer: Any, loaders: list[Any]) -> dict[str, Any]:
    """Returns each loader's length, batch size and sampler as plain data, for a checkpoint."""
    return {"loaders": [_describe(loader, trainer.world_size) for loader in loaders]}


def _describe(loader: Any, world_size: int) -> dict[str, Any]:
    described = {"class": type(loader).__name__, "batch size": getattr(loader, "batch_size", None)}
    if not isinstance(loader, DataLoader):
        return described | {"samples": None, "batches": _length(loader)}
    described["samples"] = _length(loader.dataset)
    if isinstance(loader.dataset, IterableDataset):
        return described | {"num_workers": loader.num_workers}
    batches = loader.batch_sampler
    order = order_of(loader, world_size)
    if order is None:
        described["sampler"] = type(getattr(batches, "sampler", loader._index_sampler)).__name__
    return described | {
        "batch size": getattr(batches, "batch_size", None),
        "drop_last": getattr(batches, "drop_last", False),
        "replicas": getattr(getattr(batches, "sampler", None), "num_replicas", 1),
        "order": order,
    }


def at_world_size(now: Mapping[str, Any], world_size: int) -> dict[str, Any]:
    """Guesses what a loader's description would be with `world_size` ranks.

    `now` is the loader's present entry from `describe`. The guess is for an old checkpoint that
    does not record the description.
    """
    order = now.get("order")
    is_known = order and order["kind"] != "random" and world_size > 1 and now["replicas"] > 1
    return {**now, "replicas": world_size, "order": order if is_known else None}


def replica(loader: Any) -> int:
    """Returns the data-parallel rank of a DataLoader's sampler, or 0 if it is not distributed."""
    return getattr(loader.batch_sampler.sampler, "rank", 0)


def changes(
    trainer: Any, loaders: list[Any], saved: Mapping[str, Any], old_world_size: int
) -> list[str]:
    """Compares the number of ranks and the loaders' batching with those in a checkpoint.

    It returns a phrase for each change, such as "the number of ranks from 4 to 2". `saved` is the
    checkpoint's position in the data.
    """
    found = []
    if old_world_size != trainer.world_size:
        found.append(f"the number of ranks from {old_world_size} to {trainer.world_size}")
    now = describe(trainer, loaders)["loaders"]
    before = saved["layout"]["loaders"] if "layout" in saved else now
    if len(before) != len(now):
        return [*found, f"the number of loaders from {len(before)} to {len(now)}"]
    for old, new in zip(before, now, strict=True):
        found += [
            f"the loader's {key} from {old.get(key)} to {value}"
            for key, value in new.items()
            if old.get(key) != value
        ]
    return found


def refuse_unless(possible: bool, found: list[str]) -> None:
    """Raises `UsageError` to say that the epoch cannot be continued, unless `possible` is true.

    `found` lists the changes that prevent it, such as a new batch size, for the message.
    """
    if not possible:
        raise UsageError(
            f"the checkpoint is in the middle of an epoch, and this start changes "
            f"{', and '.join(found[:3])}. The remaining samples cannot be identified: undo that "
            "until the epoch has ended. The number of ranks and the batch size may change at any "
            "step with laststep.torch.Loader, or with one DataLoader that has the usual sampler."
        )


def require_resumable_state(loaders: list[Any], found: list[str], mid_epoch: bool) -> None:
    """Raises `UsageError` if a third-party loader's saved `state_dict` no longer applies.

    `found` lists the changes since the save in the number of ranks and in the batching.
    """
    foreign = [each for each in loaders if is_stateful(each) and not isinstance(each, Loader)]
    if mid_epoch:
        refuse_unless(not (found and foreign), found)
    elif found and "ranks" in found[0] and not all(map(is_from_torchdata, foreign)):
        raise UsageError(
            f"this start changes {found[0]}, but each rank's {type(foreign[0]).__name__} has a "
            "position of its own: go back to that number, or use laststep.torch.Loader"
        )


def count_at(trainer: Any, loader: Any, left: int, done: int, old_count: int) -> int:
    """Returns how many batches Lightning should count as done, after an epoch has been rebatched.

    The number is chosen so that Lightning ends the epoch when the samples run out. At the new batch
    size and number of ranks, `left` batches remain, and the used samples would fill `done` batches.
    `old_count` is the number in the checkpoint.
    """
    total: int = trainer.num_training_batches
    if total == len(loader):
        return max(total - left, 0)
    in_steps = isinstance(trainer.limit_train_batches, int)
    return max(min(old_count if in_steps else done, total), total - left)


def count_for_state(trainer: Any, loaders: list[Any], old_count: int) -> int:
    """Returns how many batches Lightning should count as done, after a `Loader` has been rebatched.

    A `laststep.torch.Loader` adapts its own saved position to a new batch size or number of ranks.
    `old_count`, the number in the checkpoint, is returned if it cannot say how many batches remain.
    """
    if (left := loaders[0].batches_left()) is None:
        return old_count
    refuse_unless(len(loaders) == 1, ["how several loaders are batched"])
    return count_at(trainer, loaders[0], left, len(loaders[0]) - left, old_count)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
