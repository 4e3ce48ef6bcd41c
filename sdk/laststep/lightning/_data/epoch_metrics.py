"""Saves and restores the sums that `self.log(..., on_epoch=True)` gathers during an epoch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from laststep._adapters import trainers

_OPTIONS = ("fx", "name", "prog_bar", "logger", "on_step")


class EpochSums:
    """The running sums of the metrics that the module logs over one training epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._waiting: dict[str, Any] = {}
        """The saved sums of the metrics that the module has not logged since the resume."""
        self._options: dict[str, Any] = {}

    def describe(self) -> dict[str, Any]:
        """Returns each metric's running sum over this epoch, and its `self.log` arguments."""
        gathering = {
            key: metric
            for key, metric in self._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }
        sums = {
            key: {name: getattr(metric, name) for name in metric._defaults}
            for key, metric in gathering.items()
        }
        options = {key: _options_of(metric.meta) for key, metric in gathering.items()}
        return {"sums": self._waiting | sums, "logged_as": self._options | options}

    def restore(self, saved: Mapping[str, Any], patches: trainers.Patches) -> None:
        """Makes each metric continue from its saved sum when the module next logs it."""
        self._waiting, self._options = dict(saved["sums"]), dict(saved.get("logged_as", {}))
        patches.wrap(self._results, "update_metrics", self._update)

    def _update(self, method: Callable[..., None], key: str, *args: Any) -> None:
        self._restore_sum(key)
        method(key, *args)

    def _restore_sum(self, key: str) -> None:
        metric = self._results[key]
        for name, value in self._waiting.pop(key, {}).items():
            setattr(metric, name, value.to(getattr(metric, name).device))

    @contextlib.contextmanager
    def ending_epoch(self) -> Iterator[None]:
        """Adds the saved metrics that were not logged again after a resume to the epoch's results.

        Run Lightning's end of the epoch in the `with` block. Its values for the whole epoch would
        otherwise lack those metrics.
        """
        strategy = self._trainer.strategy
        left = {key: self._options[key] for key in self._waiting if key in self._options}
        for key, options in left.items():
            sums, zero = self._waiting[key], torch.zeros((), device=strategy.root_device)
            self._results.log(value=zero, batch_size=1, sync_dist_fn=strategy.reduce, **options)
            self._waiting[key] = sums
            self._restore_sum(key)
        self._waiting, self._options = {}, {}
        yield
        for key in left:  # the script's next call may have options that differ from these
            del self._results[key]


def _options_of(meta: Any) -> dict[str, Any]:
    """Returns the arguments of `self.log` that a metric's metadata records."""
    synced = {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    reduction = {"reduce_fx": meta.reduce_fx.__name__}
    return {name: getattr(meta, name) for name in _OPTIONS} | synced | reduction
