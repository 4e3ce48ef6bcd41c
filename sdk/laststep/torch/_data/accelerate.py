"""Makes Hugging Face Accelerate's `prepare()` do for a Loader what it does for a DataLoader.

Accelerate returns objects of unknown classes unchanged. A Loader's batches would then stay on the
CPU, and gradient accumulation would run across the end of an epoch, where it otherwise makes an
update.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from laststep.errors import UsageError


def watch_prepare() -> None:
    """Patches `Accelerator.prepare` to notify the Loaders that it gets, if Accelerate is used."""
    kind = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if kind is None or hasattr(kind.prepare, "prepares_loaders"):
        return
    original = kind.prepare

    @functools.wraps(original)
    def prepare(accelerator: Any, *objects: Any, **options: Any) -> Any:
        for each in objects:
            if hasattr(type(each), "_prepare_for"):
                each._prepare_for(accelerator)
        return original(accelerator, *objects, **options)

    vars(prepare)["prepares_loaders"] = True
    kind.prepare = prepare


class _Pass:
    """Stands in for a DataLoader in Accelerate's `GradientState`, during one `iter(loader)`.

    Accelerate reads these fields to learn whether a batch is the last of its epoch.
    """

    end_of_dataloader = False
    remainder = -1  # no sample is added to fill the last batch, so none has to be dropped


class AccelerateHooks:
    """Gives one Loader the device placement and end-of-epoch signal that Accelerate expects."""

    def __init__(self, accelerator: Any, is_stream: bool) -> None:
        self._gradients = accelerator.gradient_state
        self._device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        self._pass = _Pass()
        if accelerator.split_batches:
            raise UsageError(
                "a Loader's batch_size is per rank, and split_batches=True takes it for all ranks "
                "together: set split_batches=False, and divide batch_size by the number of ranks"
            )
        if is_stream and self._gradients.num_steps > 1 and self._gradients.sync_with_dataloader:
            raise UsageError(
                "Accelerate makes an update at an epoch's last batch, and a Loader does not know "
                "that batch of a stream in advance: give the Accelerator a "
                "GradientAccumulationPlugin(num_steps=..., sync_with_dataloader=False)"
            )

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Tells Accelerate that a Loader is being iterated, until the iterator `batches` is freed.

        It returns `batches` unchanged. Accelerate needs this to notice the end of an epoch.
        """
        self._pass = _Pass()
        self._gradients._add_dataloader(self._pass)
        weakref.finalize(batches, self._gradients._remove_dataloader, self._pass)
        return batches

    def finish(self, batch: Any, is_last: bool) -> Any:
        """Returns `batch` on the accelerator's device, and notes whether it is the epoch's last."""
        self._pass.end_of_dataloader = is_last
        if self._device is None:
            return batch
        send = sys.modules["accelerate.utils"].send_to_device
        return send(batch, self._device, non_blocking=self._non_blocking)
