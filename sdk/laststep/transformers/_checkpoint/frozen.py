"""Makes sure that the weights which a checkpoint leaves out are the same after a resume.

Those are the base model under a PEFT adapter, which the script loads again at each start.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from laststep.checkpoint import Checkpoint
from laststep.errors import UsageError
from laststep.torch._changes.digests import has_data
from laststep.torch._changes.edits import summarize
from laststep.torch._checkpoint.tensors import is_sharded

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED_AT_ONCE = 1 << 22
_SAMPLED = 64


class FrozenWeights:
    """Keeps a checksum of each frozen weight, and notices the ones that the run changes.

    `weights` has the parameters by name, as the script has loaded them. All ranks must create this
    object together if those are sharded.
    """

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.weights = {name: each for name, each in weights.items() if has_data(each)}
        sums = [_sum_of_bits(each) for each in self.weights.values()]
        self.checksums = dict(zip(self.weights, _totals(sums, self.weights), strict=True))
        """The checksum of all elements of each weight, whatever the number of ranks."""
        self._floats = {
            name: each
            for name, each in self.weights.items()
            if each.is_floating_point() and each.numel() and not is_sharded(each)
        }
        self._first_samples = self._samples()

    def changed(self) -> dict[str, Any]:
        """Returns the weights that the run has changed, as by merging an adapter into them."""
        pairs = zip(self._floats.items(), self._samples(), self._first_samples, strict=True)
        return dict(item for item, now, first in pairs if now != first)

    def require_same(self, saved: Mapping[str, int] | None, checkpoint: Checkpoint) -> None:
        """Raises `UsageError` if the checksums differ from those that a checkpoint has `saved`."""
        if not (saved and self.checksums) or saved == self.checksums:
            return
        names = sorted({name for name, _ in saved.items() ^ self.checksums.items()})
        raise UsageError(
            f"the base model is not the one that the adapter in {checkpoint.url} was trained on: "
            f"it differs in {summarize(names)}. Load the same model, at the same revision and with "
            "the same dtype and quantization, and call set_seed() before it if any of its weights "
            "are random. To go on with this model instead, start a job under another "
            "checkpoint.path, and give it that folder as resume_from_checkpoint"
        )

    def _samples(self) -> list[bytes]:
        """Returns the bytes of a few elements of each weight, with one copy from each device."""
        by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
        for name, each in self._floats.items():
            flat = each.data.reshape(-1)
            # An odd step, so that it does not stay in a few columns.
            sample = flat[:: len(flat) // _SAMPLED | 1].float()
            by_device.setdefault(each.device, {})[name] = sample
        found: dict[str, bytes] = {}
        for samples in by_device.values():
            sizes = list(map(len, samples.values()))
            parts = torch.split(torch.cat(list(samples.values())).cpu(), sizes)
            found |= {
                name: part.numpy().tobytes() for name, part in zip(samples, parts, strict=True)
            }
        return [found[name] for name in self._floats]


def _sum_of_bits(weight: Any) -> torch.Tensor:
    """Returns the sum of this rank's elements of a weight, each read as an integer."""
    data = (weight.to_local() if is_sharded(weight) else weight).data
    parts = data.reshape(-1).view(_INTEGERS[data.itemsize]).split(_SUMMED_AT_ONCE)
    return torch.stack([part.sum(dtype=torch.int64) for part in parts]).sum()


def _totals(sums: list[torch.Tensor], weights: Mapping[str, Any]) -> list[int]:
    """Returns the sums of whole weights, from this rank's `sums` of its parts of them."""
    for total, weight in zip(sums, weights.values(), strict=True):
        for axis, placement in enumerate(weight.placements if is_sharded(weight) else ()):
            if not placement.is_replicate():
                torch.distributed.all_reduce(total, group=weight.device_mesh.get_group(axis))
    return [int(each) for each in sums]
