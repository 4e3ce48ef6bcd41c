"""Takes a script's data loader apart, and says which of its settings a position depends on."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from laststep.torch._introspection.heap import is_a
from laststep.torch._parallel.ranks import rank_and_world_size

RANKS = "the number of ranks"
BATCH_SIZE = "batch_size"


def inner_loader(loader: Any) -> Any | None:
    """Returns the DataLoader that does the loading for `loader`, or `None` if there is none.

    That is `loader` itself, or the one inside Accelerate's wrapper or WebDataset's `WebLoader`.
    """
    if is_a(loader, "DataLoaderAdapter"):
        return loader.base_dataloader
    if is_a(loader, "DataPipeline") and loader.pipeline:
        loader = loader.pipeline[0]
    return loader if isinstance(loader, DataLoader) else None


def samplers_of(loader: Any) -> list[Any]:
    """Returns a DataLoader's samplers, outermost first: any batch sampler, then what it wraps."""
    found: list[Any] = []
    sampler = loader._index_sampler
    while sampler is not None and not any(sampler is each for each in found):
        found.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return found


def batching_of(loader: Any) -> dict[str, Any]:
    """Returns the settings of a DataLoader that decide which samples each batch has, by name."""
    samplers, is_stream = samplers_of(loader), isinstance(loader.dataset, IterableDataset)

    def first(name: str) -> int | None:
        values = (getattr(each, name, None) for each in samplers)
        return next((each for each in values if type(each) is int), None)

    common = {RANKS: rank_and_world_size()[1], BATCH_SIZE: first("batch_size")}
    if is_stream:
        return common | {"num_workers": loader.num_workers}
    return common | {
        "the sampler's num_replicas": first("num_replicas") or first("num_processes"),
        "the sampler": type(samplers[-1]).__name__,
        "the dataset's length": len(loader.dataset) if hasattr(loader.dataset, "__len__") else None,
        # PyTorch starts the sampler once more for workers, which changes what it draws.
        "num_workers": "above 0" if loader.num_workers else 0,
    }
